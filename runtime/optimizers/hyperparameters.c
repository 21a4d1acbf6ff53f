#include "runtime/optimizers/hyperparameters.h"

#include "core/names.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

enum {
  FOR_ADAMW = 1 << ADAMW,
  FOR_LAMB = 1 << LAMB,
  FOR_SGD = 1 << PYTORCH_SGD | 1 << KERAS_SGD,
  FOR_ALL = FOR_ADAMW | FOR_LAMB | FOR_SGD
};

typedef enum range { NOT_NEGATIVE, BELOW_ONE, UP_TO_ONE, FLAG } range;

static const struct {
  const char *name;
  int algorithms;
  range range;
} hypers[HYPER_COUNT] = {
    [HYPER_LR] = {"lr", FOR_ALL, NOT_NEGATIVE},
    [HYPER_WEIGHT_DECAY] = {"weight_decay", FOR_ALL, NOT_NEGATIVE},
    [HYPER_MAX_GRAD_NORM] = {"max_grad_norm", FOR_ALL, NOT_NEGATIVE},
    [HYPER_BETA1] = {"beta1", FOR_ADAMW | FOR_LAMB, BELOW_ONE},
    [HYPER_BETA2] = {"beta2", FOR_ADAMW | FOR_LAMB, BELOW_ONE},
    [HYPER_EPS] = {"eps", FOR_ADAMW | FOR_LAMB, NOT_NEGATIVE},
    [HYPER_DECAY_TIMES_LR] = {"decay_times_lr", FOR_ADAMW, FLAG},
    [HYPER_EPS_HAT] = {"eps_hat", FOR_ADAMW, FLAG},
    [HYPER_DEBIAS] = {"debias", FOR_LAMB, FLAG},
    [HYPER_GRAD_AVERAGING] = {"grad_averaging", FOR_LAMB, FLAG},
    [HYPER_ALWAYS_ADAPT] = {"always_adapt", FOR_LAMB, FLAG},
    [HYPER_TRUST_CLIP] = {"trust_clip", FOR_LAMB, FLAG},
    [HYPER_WEIGHT_NORM_CLIP] = {"weight_norm_clip", FOR_LAMB, NOT_NEGATIVE},
    [HYPER_L2_DECAY] = {"l2_decay", FOR_LAMB, FLAG},
    [HYPER_APPLY_FP16] = {"apply_fp16", FOR_LAMB, FLAG},
    [HYPER_MOMENTUM] = {"momentum", FOR_SGD, NOT_NEGATIVE},
    [HYPER_DAMPENING] = {"dampening", FOR_SGD, UP_TO_ONE},
    [HYPER_NESTEROV] = {"nesterov", FOR_SGD, FLAG},
};

const char *algorithm_name(algorithm kind) {
  static const char *const names[] = {"AdamW", "LAMB", "SGD", "Keras's SGD"};
  return names[kind];
}

const char *hyper_name(algorithm kind, hyper which) {
  return hypers[which].algorithms & 1 << kind ? hypers[which].name : NULL;
}

halay_status hyper_find(algorithm kind, const char *name, hyper *found) {
  const char *names[HYPER_COUNT];
  for (hyper which = 0; which < HYPER_COUNT; which++) names[which] = hyper_name(kind, which);
  char what[64];
  snprintf(what, sizeof what, "%s hyperparameter", algorithm_name(kind));
  size_t index = 0;
  TRY(names_find(what, name, names, HYPER_COUNT, &index));
  *found = (hyper)index;
  return HALAY_OK;
}

/* What the value should have been, or NULL if it is fine. The arithmetic is float32. */
static const char *objection(range allowed, double value) {
  switch (allowed) {
  case NOT_NEGATIVE:
    if (!(value >= 0 && isfinite(value))) return "finite and not negative";
    return value <= FLT_MAX ? NULL : "within float32's range";
  case BELOW_ONE: return value >= 0 && value < 1 ? NULL : "at least 0 and below 1";
  case UP_TO_ONE: return value >= 0 && value <= 1 ? NULL : "from 0 to 1";
  case FLAG: break;
  }
  return value == 0 || value == 1 ? NULL : "0 or 1";
}

halay_status hyper_check_value(algorithm kind, hyper which, double value) {
  const char *expected = objection(hypers[which].range, value);
  if (kind == KERAS_SGD && value != 0 && (which == HYPER_WEIGHT_DECAY || which == HYPER_DAMPENING))
    expected = "0 in Keras's SGD; use \"sgd\" instead";
  if (!expected) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be %s", hypers[which].name, value,
              expected);
}

halay_status hyper_check_together(const double *values, size_t group) {
  if (isnan(values[HYPER_WEIGHT_DECAY]))
    return FAIL(HALAY_ERROR_ARGUMENT, "group %zu: this preset has no default weight_decay; set one",
                group);
  if (values[HYPER_NESTEROV] != 0 && (values[HYPER_MOMENTUM] == 0 || values[HYPER_DAMPENING] != 0))
    return FAIL(HALAY_ERROR_ARGUMENT, "group %zu: nesterov needs momentum above 0 and no dampening",
                group);
  return HALAY_OK;
}
