#pragma once

#include "kernels/math/update.h"

/* Keras's momentum uses the same code, with -lr in m_gain and -1 in lr. */
KERNEL_INLINE weight_state sgd_update(const kernel_coefficients *c, real g, weight_state x) {
  g = with_l2_decay(c, g, x.w);
  real direction = x.m = first_moment(c, x.m, g);
  /* The hint keeps jumps out of the common loop, which they slow by up to 20% on the CPU. */
  if (__builtin_expect(c->nesterov, 0))
    direction = scale_add(c->look_ahead, x.m, real_splat(c->m_gain) * g);
  x.w = scale_add(-c->lr, direction, x.w);
  return x;
}
