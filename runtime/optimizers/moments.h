/* What the algorithms that keep Adam's two moments have in common. */
#pragma once

#include "runtime/optimizers/algorithm.h"

enum { BETA1 = FIRST_OWN_HYPER, BETA2, EPS, AFTER_MOMENT_HYPERS };
#define MOMENT_HYPERS                                                                              \
  {"beta1", below_one}, {"beta2", below_one}, { "eps", not_negative }
#define MOMENT_DEFAULTS [HYPER_LR] = 1e-3, [BETA1] = 0.9, [BETA2] = 0.999

static inline double bias_correction(update_inputs in, int beta) {
  return 1 - pow(in.group->hypers[beta], (double)in.update_count);
}

static inline kernel_coefficients moment_coefficients(update_inputs in) {
  const double *hypers = in.group->hypers;
  return (kernel_coefficients){.m_keep = (float)hypers[BETA1],
                               .m_gain = (float)(1 - hypers[BETA1]),
                               .v_keep = (float)hypers[BETA2],
                               .v_gain = (float)(1 - hypers[BETA2]),
                               .m_debias = (float)(1 / bias_correction(in, BETA1)),
                               .v_debias = (float)(1 / sqrt(bias_correction(in, BETA2))),
                               .eps = (float)hypers[EPS],
                               .lr = (float)hypers[HYPER_LR]};
}
