#pragma once

#include "kernels/math/update.h"

KERNEL_INLINE weight_state adamw_update(const kernel_coefficients *c, real g, weight_state x) {
  x = with_new_moments(c, g, x);
  x.w = scale_add(-c->lr, adam_direction(c, x), scale_add(-c->decay, x.w, x.w));
  return x;
}
