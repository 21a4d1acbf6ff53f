#pragma once

#include "kernels/math/update.h"

/* The weight stays as it is, because the direction must first be orthogonalized as a matrix. */
KERNEL_INLINE weight_state muon_update(const kernel_coefficients *c, real g, weight_state x) {
  x.u = x.m = first_moment(c, x.m, g);
  if (c->nesterov) x.u = first_moment(c, x.m, g);
  return x;
}
