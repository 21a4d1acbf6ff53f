/* Adam's direction, scaled for each tensor by a trust ratio (You et al., 2020). */
#include "runtime/optimizers/moments.h"

enum {
  DEBIAS = AFTER_MOMENT_HYPERS,
  GRAD_AVERAGING,
  ALWAYS_ADAPT,
  TRUST_CLIP,
  WEIGHT_NORM_CLIP,
  L2_DECAY,
  APPLY_FP16
};

static kernel_coefficients coefficients(update_inputs in) {
  const double *hypers = in.group->hypers;
  kernel_coefficients c = moment_coefficients(in);
  if (!hypers[DEBIAS]) c.m_debias = c.v_debias = 1;
  if (!hypers[GRAD_AVERAGING]) c.m_gain = 1;
  if (hypers[L2_DECAY])
    c.l2 = (float)in.weight_decay;
  else
    c.decay = (float)in.weight_decay;
  c.adapt = !in.no_adapt && (hypers[ALWAYS_ADAPT] || in.weight_decay != 0);
  c.max_weight_norm = hypers[WEIGHT_NORM_CLIP] > 0 ? (float)hypers[WEIGHT_NORM_CLIP] : INFINITY;
  c.max_ratio = hypers[TRUST_CLIP] ? 1 : INFINITY;
  c.apply_fp16 = hypers[APPLY_FP16] != 0;
  return c;
}

static const algorithm_descriptor lamb = {.name = "LAMB",
                                          .checkpoint_name = "lamb",
                                          .hypers = {COMMON_HYPERS,
                                                     MOMENT_HYPERS,
                                                     {"debias", zero_or_one},
                                                     {"grad_averaging", zero_or_one},
                                                     {"always_adapt", zero_or_one},
                                                     {"trust_clip", zero_or_one},
                                                     {"weight_norm_clip", not_negative},
                                                     {"l2_decay", zero_or_one},
                                                     {"apply_fp16", zero_or_one}},
                                          .state_slots = {[SLOT_M] = "m", [SLOT_V] = "v"},
                                          .phases = {{PASS, KERNEL_LAMB},
                                                     {NORM_PHASE, KERNEL_TRUST_RATIOS},
                                                     {PASS, KERNEL_APPLY_DIRECTION}},
                                          .phase_count = 3,
                                          .coefficients = coefficients};

#define DEFAULTS MOMENT_DEFAULTS, [EPS] = 1e-6, [DEBIAS] = 1, [GRAD_AVERAGING] = 1
static const double optax[MAX_HYPERS] = {DEFAULTS, [ALWAYS_ADAPT] = 1};
static const double timm[MAX_HYPERS] = {
    DEFAULTS, [HYPER_WEIGHT_DECAY] = 0.01, [HYPER_MAX_GRAD_NORM] = 1};
static const double bert[MAX_HYPERS] = {DEFAULTS, [ALWAYS_ADAPT] = 1, [APPLY_FP16] = 1};
static const char *const bert_no_decay[] = {"bias", "beta", NULL};
static const char *const bert_no_adapt[] = {"bias", "beta", "gamma", NULL};

const preset lamb_presets[] = {{"lamb", &lamb, .hypers = optax},
                               {"optax/lamb", &lamb, .hypers = optax},
                               {"timm/lamb", &lamb, .hypers = timm},
                               {"apex/lamb", &lamb, .hypers = timm},
                               {"graphcore/lamb", &lamb, .hypers = optax},
                               {"graphcore-bert/LAMB", &lamb, bert, bert_no_decay, bert_no_adapt},
                               {0}};
