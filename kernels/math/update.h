/* The types and helpers that every optimizer's update uses. */
#pragma once

#include "kernels/math/real.h"

#include <stdbool.h>

/* The constants of one update. The host computes them from the hyperparameters in each step. */
typedef struct kernel_coefficients {
  float l2;                 /* g <- g + l2 * w */
  float m_keep, m_gain;     /* m <- m_keep * m + m_gain * g */
  float v_keep, v_gain;     /* v <- v_keep * v + v_gain * g * g */
  float m_debias, v_debias; /* 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t) */
  float eps;
  float decay;         /* decoupled weight decay */
  float applied_decay; /* w <- (1 - applied_decay) * w, in KERNEL_APPLY_DIRECTION */
  float lr;
  float look_ahead;                 /* Nesterov's factor on m */
  float max_weight_norm, max_ratio; /* limits on the trust ratio; infinity for none */
  bool adapt, apply_fp16, nesterov, has_momentum;
} kernel_coefficients;

/* One weight, its first and second moments, and its update direction. */
typedef struct weight_state {
  real w, m, v, u;
} weight_state;

/* a * x + y */
KERNEL_INLINE real scale_add(float a, real x, real y) { return real_fma(real_splat(a), x, y); }

KERNEL_INLINE real with_l2_decay(const kernel_coefficients *c, real g, real w) {
  return scale_add(c->l2, w, g);
}

KERNEL_INLINE real first_moment(const kernel_coefficients *c, real m, real g) {
  return scale_add(c->m_keep, m, real_splat(c->m_gain) * g);
}

KERNEL_INLINE weight_state with_new_moments(const kernel_coefficients *c, real g, weight_state x) {
  x.m = first_moment(c, x.m, g);
  x.v = scale_add(c->v_keep, x.v, real_splat(c->v_gain) * g * g);
  return x;
}

KERNEL_INLINE real adam_direction(const kernel_coefficients *c, weight_state x) {
  return real_splat(c->m_debias) * x.m / scale_add(c->v_debias, real_sqrt(x.v), real_splat(c->eps));
}
