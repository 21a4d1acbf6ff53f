/* The optimizers' arithmetic, written once for every back end.
 *
 * The including file defines `real`, one float or a vector of them, with real_splat, real_fma,
 * real_sqrt, real_min_number and real_round_f16. Only correctly rounded operations appear, every
 * fused multiply-add is explicit and the build forbids contraction, so all back ends give the same
 * bits. */
#ifndef HALAY_KERNELS_MATH_FORMULAS_H
#define HALAY_KERNELS_MATH_FORMULAS_H

#include "kernels/ops.h"

#include <math.h>

/* a * x + y */
KERNEL_INLINE real scale_add(float a, real x, real y) { return real_fma(real_splat(a), x, y); }

KERNEL_INLINE real gradient_of(real sum, float unscale, float grad_scale) {
  return sum * real_splat(unscale) * real_splat(grad_scale);
}

KERNEL_INLINE real first_moment(const kernel_coefficients *coefficients, real m, real g) {
  return scale_add(coefficients->m_keep, m, real_splat(coefficients->m_gain) * g);
}

KERNEL_INLINE real second_moment(const kernel_coefficients *coefficients, real v, real g) {
  return scale_add(coefficients->v_keep, v, real_splat(coefficients->v_gain) * g * g);
}

KERNEL_INLINE real with_l2_decay(const kernel_coefficients *coefficients, real g, real w) {
  return scale_add(coefficients->l2, w, g);
}

KERNEL_INLINE real adam_direction(const kernel_coefficients *coefficients, real m, real v) {
  return real_splat(coefficients->m_debias) * m /
         scale_add(coefficients->v_debias, real_sqrt(v), real_splat(coefficients->eps));
}

KERNEL_INLINE real adamw_weight(const kernel_coefficients *coefficients, real w, real m, real v) {
  return scale_add(-coefficients->lr, adam_direction(coefficients, m, v),
                   scale_add(-coefficients->decay, w, w));
}

/* Both conventions fit: Keras's has the rate in m_gain, and -1 in its place. */
KERNEL_INLINE real sgd_weight(const kernel_coefficients *coefficients, real w, real m, real g) {
  /* The hint keeps the usual loop free of jumps, which cost it up to a fifth on the CPU. */
  if (__builtin_expect(coefficients->nesterov, 0))
    m = scale_add(coefficients->look_ahead, m, real_splat(coefficients->m_gain) * g);
  return scale_add(-coefficients->lr, m, w);
}

KERNEL_INLINE real lamb_direction(const kernel_coefficients *coefficients, real w, real m, real v) {
  return scale_add(coefficients->decay, w, adam_direction(coefficients, m, v));
}

KERNEL_INLINE real lamb_weight(const kernel_coefficients *coefficients, float rate, real w,
                               real u) {
  if (!coefficients->apply_fp16) return scale_add(-rate, u, w);
  return w - real_round_f16(real_round_f16(real_splat(rate)) * real_round_f16(u));
}

typedef struct element {
  real w, m, v, u;
} element;

/* One of the optimizers' operations, on what it reads of `x`. */
KERNEL_INLINE element optimize(kernel_op op, const kernel_coefficients *coefficients, float rate,
                               real g, element x) {
  if (op == KERNEL_LAMB_APPLY) {
    x.w = lamb_weight(coefficients, rate, x.w, x.u);
    return x;
  }
  if (op != KERNEL_ADAMW) g = with_l2_decay(coefficients, g, x.w);
  x.m = first_moment(coefficients, x.m, g);
  if (uses_moments(op)) x.v = second_moment(coefficients, x.v, g);
  if (op == KERNEL_SGD) x.w = sgd_weight(coefficients, x.w, x.m, g);
  if (op == KERNEL_ADAMW) x.w = adamw_weight(coefficients, x.w, x.m, x.v);
  if (op == KERNEL_LAMB_MOMENTS) x.u = lamb_direction(coefficients, x.w, x.m, x.v);
  return x;
}

/* 0 if x is finite, and otherwise NaN, which survives any sum. A norm would not do as the test,
 * since finite values can overflow it. */
KERNEL_INLINE real zero_if_finite(real x) { return x * real_splat(0); }

KERNEL_INLINE real one_if_not_finite(real x) {
  return real_min_number(zero_if_finite(x), real_splat(1));
}

/* The least float32 that rounds to infinity in `type`. bfloat16 has float32's range, but for the
 * last 0.2%. */
KERNEL_INLINE float first_overflow_in(halay_dtype type) {
  return type == HALAY_F16 ? 65520.0F : INFINITY;
}

/* Whether `op` has ruined an element. A gradient, m or u that is not finite shows in the weight,
 * but an infinite v does not: it only stops the weight for good. */
KERNEL_INLINE bool is_ruined(kernel_op op, float first_overflow, float w, float v) {
  return (updates_weights(op) && !(fabsf(w) < first_overflow)) ||
         (uses_moments(op) && !(fabsf(v) < INFINITY));
}

/* An element's term of the checksum, which wraps and so may be added in any order. Each step can be
 * undone, so any change to one element changes the sum. The steps are not linear, so that changes
 * to many elements, such as another constant in all of them, cancel only by chance. */
KERNEL_INLINE uint32_t checksum_term(uint32_t bits, uint32_t position) {
  uint32_t x = bits + position * 0x9e3779b1U;
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

KERNEL_INLINE void add_sums(kernel_sums *total, double weights, double direction) {
  total->weights += weights;
  total->direction += direction;
}

/* lr times the trust ratio, from a whole tensor's sums of squares. */
KERNEL_INLINE float lamb_rate(const kernel_coefficients *coefficients, double w_squares,
                              double u_squares) {
  float w_norm = (float)sqrt(w_squares);
  float u_norm = (float)sqrt(u_squares);
  if (w_norm > coefficients->max_weight_norm) w_norm = coefficients->max_weight_norm;
  float ratio = coefficients->adapt && w_norm > 0 && u_norm > 0 ? w_norm / u_norm : 1.0F;
  return coefficients->lr * (ratio > coefficients->max_ratio ? coefficients->max_ratio : ratio);
}

/* From the whole gradient's sums. Clipping by a norm that has overflowed would zero the gradient,
 * so that skips the step too. */
KERNEL_INLINE void clip(kernel_scalars *scalars, kernel_sums total, float max_norm,
                        bool has_dynamic_scale) {
  double norm = sqrt(total.direction);
  scalars->grad_norm = norm;
  bool overflows = isfinite(max_norm) ? !isfinite(norm) : total.weights != 0;
  scalars->skips = has_dynamic_scale ? overflows : scalars->non_finite.dropped != 0;
  scalars->non_finite.dropped_steps += scalars->skips && !has_dynamic_scale;
  if (!(norm <= (double)max_norm))
    scalars->grad_scale = (float)((double)scalars->grad_scale * (double)max_norm / norm);
}

#endif
