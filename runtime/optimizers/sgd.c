/* SGD with momentum. PyTorch's momentum buffer sums gradients, whereas Keras's sums updates, which
 * have the learning rate in them. So the two are separate algorithms that share a kernel. */
#include "runtime/optimizers/algorithm.h"

enum { MOMENTUM = FIRST_OWN_HYPER, DAMPENING, NESTEROV };

static const char *check_together(const double *hypers) {
  bool fits = !hypers[NESTEROV] || (hypers[MOMENTUM] > 0 && hypers[DAMPENING] == 0);
  return fits ? NULL : "nesterov needs momentum above 0 and no dampening";
}

/* After a change of rate, momentum correction rescales the buffer once (Goyal et al., 2017). */
static double momentum(const group_values *group) {
  if (group->lr_before_change <= 0) return group->hypers[MOMENTUM];
  return group->hypers[MOMENTUM] * group->hypers[HYPER_LR] / group->lr_before_change;
}

static kernel_coefficients keras_coefficients(update_inputs in) {
  const double *hypers = in.group->hypers;
  return (kernel_coefficients){.m_keep = (float)momentum(in.group),
                               .m_gain = (float)-hypers[HYPER_LR],
                               .look_ahead = (float)momentum(in.group),
                               .lr = -1,
                               .nesterov = hypers[NESTEROV] != 0,
                               .has_momentum = hypers[MOMENTUM] > 0};
}

static kernel_coefficients pytorch_coefficients(update_inputs in) {
  kernel_coefficients c = keras_coefficients(in);
  bool starts_buffer = in.update_count == 1 || !c.has_momentum;
  if (starts_buffer) c.m_keep = 0;
  c.m_gain = starts_buffer ? 1 : (float)(1 - in.group->hypers[DAMPENING]);
  c.l2 = (float)in.weight_decay;
  c.lr = (float)in.group->hypers[HYPER_LR];
  return c;
}

static const algorithm_descriptor pytorch_sgd = {.name = "SGD",
                                                 .checkpoint_name = "sgd",
                                                 .hypers = {COMMON_HYPERS,
                                                            {"momentum", not_negative},
                                                            {"dampening", up_to_one},
                                                            {"nesterov", zero_or_one}},
                                                 .state_slots = {[SLOT_M] = "m"},
                                                 .phases = {{PASS, KERNEL_SGD}},
                                                 .phase_count = 1,
                                                 .coefficients = pytorch_coefficients,
                                                 .check_together = check_together,
                                                 .momentum = momentum};

static const char *only_zero(double value) {
  return value == 0 ? NULL : "0 in Keras's SGD; use \"sgd\" instead";
}

static const algorithm_descriptor keras_sgd = {.name = "Keras's SGD",
                                               .checkpoint_name = "keras/sgd",
                                               .hypers = {{"lr", not_negative},
                                                          {"weight_decay", only_zero},
                                                          {"max_grad_norm", not_negative},
                                                          {"skip_grad_norm", not_negative},
                                                          {"momentum", not_negative},
                                                          {"dampening", only_zero},
                                                          {"nesterov", zero_or_one}},
                                               .state_slots = {[SLOT_M] = "m"},
                                               .phases = {{PASS, KERNEL_SGD}},
                                               .phase_count = 1,
                                               .coefficients = keras_coefficients,
                                               .check_together = check_together,
                                               .momentum = momentum,
                                               .corrects_momentum = true};

static const double pytorch[MAX_HYPERS] = {[HYPER_LR] = 1e-3};
static const double keras[MAX_HYPERS] = {[HYPER_LR] = 0.01};

const preset sgd_presets[] = {{"sgd", &pytorch_sgd, .hypers = pytorch},
                              {"pytorch/sgd", &pytorch_sgd, .hypers = pytorch},
                              {"keras/sgd", &keras_sgd, .hypers = keras},
                              {0}};
