/* The optimizers' arithmetic, written once for every back end.
 *
 * The including file defines `real`, one float or a vector of them, with real_splat, real_fma,
 * real_sqrt and real_round_f16. Only correctly rounded operations appear, every fused multiply-add
 * is explicit and the build forbids contraction, so all back ends give the same bits. */
#ifndef HALAY_KERNELS_FORMULAS_H
#define HALAY_KERNELS_FORMULAS_H

#include "kernels/inline.h"
#include "kernels/job.h"

#include <math.h>

/* a * x + y */
KERNEL_INLINE real scale_add(float a, real x, real y) { return real_fma(real_splat(a), x, y); }

KERNEL_INLINE real first_moment(const kernel_rule *rule, real m, real g) {
  return scale_add(rule->m_keep, m, real_splat(rule->m_gain) * g);
}

KERNEL_INLINE real second_moment(const kernel_rule *rule, real v, real g) {
  return scale_add(rule->v_keep, v, real_splat(rule->v_gain) * g * g);
}

KERNEL_INLINE real with_l2_decay(const kernel_rule *rule, real g, real w) {
  return scale_add(rule->l2, w, g);
}

KERNEL_INLINE real adam_direction(const kernel_rule *rule, real m, real v) {
  return real_splat(rule->m_debias) * m /
         scale_add(rule->v_debias, real_sqrt(v), real_splat(rule->eps));
}

KERNEL_INLINE real adamw_weight(const kernel_rule *rule, real w, real m, real v) {
  return scale_add(-rule->lr, adam_direction(rule, m, v), scale_add(-rule->decay, w, w));
}

/* Both conventions fit: Keras's has the rate in m_gain, and -1 in its place. */
KERNEL_INLINE real sgd_weight(const kernel_rule *rule, real w, real m, real g) {
  if (rule->nesterov) m = scale_add(rule->look_ahead, m, real_splat(rule->m_gain) * g);
  return scale_add(-rule->lr, m, w);
}

KERNEL_INLINE real lamb_direction(const kernel_rule *rule, real w, real m, real v) {
  return scale_add(rule->decay, w, adam_direction(rule, m, v));
}

KERNEL_INLINE real lamb_weight(const kernel_rule *rule, float rate, real w, real u) {
  if (!rule->apply_fp16) return scale_add(-rate, u, w);
  return w - real_round_f16(real_round_f16(real_splat(rate)) * real_round_f16(u));
}

/* lr times the trust ratio, from a whole tensor's sums of squares. */
KERNEL_INLINE float lamb_rate(const kernel_rule *rule, double w_squares, double u_squares) {
  float w_norm = (float)sqrt(w_squares);
  float u_norm = (float)sqrt(u_squares);
  if (w_norm > rule->max_weight_norm) w_norm = rule->max_weight_norm;
  float ratio = rule->adapt && w_norm > 0 && u_norm > 0 ? w_norm / u_norm : 1.0F;
  return rule->lr * (ratio > rule->max_ratio ? rule->max_ratio : ratio);
}

/* A norm that is NaN spreads to the scale, as in PyTorch. */
KERNEL_INLINE float clipped_scale(float scale, double norm, float max_norm) {
  return norm <= (double)max_norm ? scale : (float)((double)scale * (double)max_norm / norm);
}

#endif
