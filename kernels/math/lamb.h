#pragma once

#include "kernels/math/update.h"

/* The weight stays as it is, because the trust ratio needs the norms of the whole tensor. */
KERNEL_INLINE weight_state lamb_update(const kernel_coefficients *c, real g, weight_state x) {
  x = with_new_moments(c, with_l2_decay(c, g, x.w), x);
  x.u = scale_add(c->decay, x.w, adam_direction(c, x));
  return x;
}
