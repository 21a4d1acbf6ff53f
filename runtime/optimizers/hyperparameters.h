/* The hyperparameters' names and ranges, and the presets that fill them in. */
#ifndef HALAY_RUNTIME_OPTIMIZERS_HYPERPARAMETERS_H
#define HALAY_RUNTIME_OPTIMIZERS_HYPERPARAMETERS_H

#include "core/status.h"

#include <stdbool.h>

typedef enum algorithm { ADAMW, LAMB, PYTORCH_SGD, KERAS_SGD } algorithm;

typedef enum hyper {
  HYPER_LR,
  HYPER_WEIGHT_DECAY,
  HYPER_MAX_GRAD_NORM,
  HYPER_BETA1,
  HYPER_BETA2,
  HYPER_EPS,
  HYPER_DECAY_TIMES_LR,
  HYPER_EPS_HAT,
  HYPER_DEBIAS,
  HYPER_GRAD_AVERAGING,
  HYPER_ALWAYS_ADAPT,
  HYPER_TRUST_CLIP,
  HYPER_WEIGHT_NORM_CLIP,
  HYPER_L2_DECAY,
  HYPER_APPLY_FP16,
  HYPER_MOMENTUM,
  HYPER_DAMPENING,
  HYPER_NESTEROV,
  HYPER_COUNT
} hyper;

/* All that a group adds to an update; ranks compare and broadcast it whole. */
typedef struct group_values {
  double hypers[HYPER_COUNT];
  double lr_before_change; /* what momentum correction starts from, or NO_CORRECTION */
} group_values;

#define NO_CORRECTION (-1.0)

typedef struct preset {
  const char *name;
  algorithm algorithm;
  const double *values; /* by `hyper`; NaN for one that the caller must give */
  const char *const *no_decay, *const *no_adapt; /* NULL, or ending with NULL */
} preset;

halay_status preset_find(const char *name, const preset **found);

const char *algorithm_name(algorithm kind);
static inline bool is_sgd(algorithm kind) { return kind == PYTORCH_SGD || kind == KERAS_SGD; }

/* NULL if the algorithm has no such hyperparameter. */
const char *hyper_name(algorithm kind, hyper which);
halay_status hyper_find(algorithm kind, const char *name, hyper *found);
halay_status hyper_check_value(algorithm kind, hyper which, double value);

/* The rules that tie several values together. They wait for a commit or a step, so that values can
 * be set in any order. */
halay_status hyper_check_together(const double *values, size_t group);

#endif
