#pragma once

#include "kernels/math/update.h"

KERNEL_INLINE weight_state adam_update(const kernel_coefficients *c, real g, weight_state x) {
  x = with_new_moments(c, with_l2_decay(c, g, x.w), x);
  x.w = scale_add(-c->lr, adam_direction(c, x), x.w);
  return x;
}
