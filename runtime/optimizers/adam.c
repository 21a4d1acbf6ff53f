/* Adam (Kingma and Ba, 2015) as in PyTorch, which adds the weight decay to the gradient. */
#include "runtime/optimizers/moments.h"

static kernel_coefficients coefficients(update_inputs in) {
  kernel_coefficients c = moment_coefficients(in);
  c.l2 = (float)in.weight_decay;
  return c;
}

static const algorithm_descriptor adam = {.name = "Adam",
                                          .checkpoint_name = "adam",
                                          .hypers = {COMMON_HYPERS, MOMENT_HYPERS},
                                          .state_slots = {[SLOT_M] = "m", [SLOT_V] = "v"},
                                          .phases = {{PASS, KERNEL_ADAM}},
                                          .phase_count = 1,
                                          .coefficients = coefficients};

static const double pytorch[MAX_HYPERS] = {MOMENT_DEFAULTS, [EPS] = 1e-8};

const preset adam_presets[] = {
    {"adam", &adam, .hypers = pytorch}, {"pytorch/adam", &adam, .hypers = pytorch}, {0}};
