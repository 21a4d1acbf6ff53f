/* Adam with decoupled weight decay (Loshchilov and Hutter, 2019). */
#include "runtime/optimizers/moments.h"

enum { DECAY_TIMES_LR = AFTER_MOMENT_HYPERS, EPS_HAT };

static kernel_coefficients coefficients(update_inputs in) {
  const double *hypers = in.group->hypers;
  kernel_coefficients c = moment_coefficients(in);
  if (hypers[EPS_HAT]) c.eps = (float)(hypers[EPS] / sqrt(bias_correction(in, BETA2)));
  c.decay = (float)(in.weight_decay * (hypers[DECAY_TIMES_LR] ? hypers[HYPER_LR] : 1));
  return c;
}

static const algorithm_descriptor adamw = {.name = "AdamW",
                                           .checkpoint_name = "adamw",
                                           .hypers = {COMMON_HYPERS,
                                                      MOMENT_HYPERS,
                                                      {"decay_times_lr", zero_or_one},
                                                      {"eps_hat", zero_or_one}},
                                           .state_slots = {[SLOT_M] = "m", [SLOT_V] = "v"},
                                           .phases = {{PASS, KERNEL_ADAMW}},
                                           .phase_count = 1,
                                           .coefficients = coefficients};

static const double pytorch[MAX_HYPERS] = {
    MOMENT_DEFAULTS, [EPS] = 1e-8, [HYPER_WEIGHT_DECAY] = 0.01, [DECAY_TIMES_LR] = 1};
static const double keras[MAX_HYPERS] = {
    MOMENT_DEFAULTS, [EPS] = 1e-7, [HYPER_WEIGHT_DECAY] = 0.004, [DECAY_TIMES_LR] = 1,
    [EPS_HAT] = 1};
static const double tfaddons[MAX_HYPERS] = {
    MOMENT_DEFAULTS, [EPS] = 1e-7, [HYPER_WEIGHT_DECAY] = NAN, [EPS_HAT] = 1};
static const double graphcore[MAX_HYPERS] = {MOMENT_DEFAULTS, [EPS] = 1e-6};

const preset adamw_presets[] = {{"adamw", &adamw, .hypers = pytorch},
                                {"pytorch/adamw", &adamw, .hypers = pytorch},
                                {"keras/adamw", &adamw, .hypers = keras},
                                {"tfaddons/adamw", &adamw, .hypers = tfaddons},
                                {"graphcore/adamw", &adamw, .hypers = graphcore},
                                {"graphcore-bert/AdamW", &adamw, .hypers = graphcore},
                                {0}};
