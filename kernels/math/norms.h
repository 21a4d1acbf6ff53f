/* The arithmetic that scales a gradient or an update: loss scaling, clipping and trust ratios. */
#pragma once

#include "kernels/args.h"

#include <float.h>
#include <math.h>

KERNEL_INLINE real gradient_of(real sum, float unscale, float grad_scale) {
  return sum * real_splat(unscale) * real_splat(grad_scale);
}

KERNEL_INLINE void add_sums(kernel_sums *total, double weights, double direction) {
  total->weights += weights;
  total->direction += direction;
}

/* Returns lr times the trust ratio, given a whole tensor's sums of squares. Without `adapt` the
 * sums are ignored, since the tensor may belong to an algorithm that takes none. */
KERNEL_INLINE float adapt_lr(const kernel_coefficients *c, double w_squares, double u_squares) {
  if (!c->adapt) return c->lr;
  float w_norm = (float)sqrt(w_squares);
  float u_norm = (float)sqrt(u_squares);
  if (w_norm > c->max_weight_norm) w_norm = c->max_weight_norm;
  float ratio = w_norm > 0 && u_norm > 0 ? w_norm / u_norm : 1.0F;
  return c->lr * (ratio > c->max_ratio ? c->max_ratio : ratio);
}

/* What a matrix is multiplied by to get a norm of at most 1. It is finite even if eps is 0. */
KERNEL_INLINE float normalizing_factor(double squares, double eps) {
  return (float)(1 / fmax(sqrt(squares), fmax(eps, (double)FLT_MIN)));
}

/* `total` covers the whole gradient. A norm that has overflowed also skips the step, because
 * clipping by it would zero the gradient. */
KERNEL_INLINE void clip(kernel_scalars *scalars, kernel_sums total, clip_limits limits) {
  double norm = sqrt(total.direction);
  double max_norm = (double)limits.max_grad_norm;
  scalars->grad_norm = norm;
  bool overflows = isfinite(max_norm) ? !isfinite(norm) : total.weights != 0;
  bool is_spike = limits.skip_grad_norm > 0 && !(norm <= (double)limits.skip_grad_norm);
  scalars->skips = limits.may_skip ? overflows || is_spike : scalars->non_finite.in_gradient != 0;
  scalars->non_finite.skipped_steps += scalars->skips && !limits.may_skip;
  if (!(norm <= max_norm))
    scalars->grad_scale = (float)((double)scalars->grad_scale * max_norm / norm);
}

KERNEL_INLINE real with_direction(const kernel_coefficients *c, float adapted_lr, weight_state x) {
  x.w = real_splat(1 - c->applied_decay) * x.w;
  if (!c->apply_fp16) return scale_add(-adapted_lr, x.u, x.w);
  return x.w - real_round_f16(real_round_f16(real_splat(adapted_lr)) * real_round_f16(x.u));
}
