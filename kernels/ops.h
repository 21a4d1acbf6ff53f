/* What each operation reads and writes, and the arithmetic that it applies to an element. */
#pragma once

#include "kernels/math/norms.h"

KERNEL_INLINE KERNEL_CONSTEXPR bool is_optimizer(kernel_op op) {
#define OR_IS(name, row_op, traits) || op == (row_op)
  return false FOR_EACH_OPTIMIZER(OR_IS); /* NOLINT(readability-simplify-boolean-expr) */
}

KERNEL_INLINE bool has_trait(kernel_op op, int trait) {
#define OR_HAS(name, row_op, traits) || (op == (row_op) && (trait & (traits)))
  return false FOR_EACH_OPTIMIZER(OR_HAS); /* NOLINT(readability-simplify-boolean-expr) */
}

KERNEL_INLINE bool is_norm_phase(kernel_op op) {
  return op == KERNEL_CLIP || op == KERNEL_TRUST_RATIOS;
}
KERNEL_INLINE bool reads_sources(kernel_op op) {
  return op != KERNEL_APPLY_DIRECTION && op != KERNEL_ZERO;
}
KERNEL_INLINE bool writes_sum(kernel_op op) { return op == KERNEL_SUM || op == KERNEL_SUM_NORM; }
KERNEL_INLINE bool clears_gradient(kernel_op op) {
  return op == KERNEL_PACK_AND_ZERO || op == KERNEL_ZERO;
}
KERNEL_INLINE bool writes_direction(kernel_op op) { return has_trait(op, WRITES_DIRECTION); }
KERNEL_INLINE bool has_trust_ratios(kernel_op op) { return has_trait(op, HAS_TRUST_RATIOS); }
KERNEL_INLINE bool takes_norms(kernel_op op) {
  return op == KERNEL_SUM_NORM || has_trust_ratios(op);
}
KERNEL_INLINE bool uses_v(kernel_op op) { return has_trait(op, USES_V); }

KERNEL_INLINE bool uses_m(kernel_op op, const kernel_coefficients *c) {
  return has_trait(op, USES_M) || (has_trait(op, USES_M_WITH_MOMENTUM) && c->has_momentum);
}

/* These operations need the tensor's coefficients, and do nothing in a skipped step. */
KERNEL_INLINE bool optimizes(kernel_op op) {
  return is_optimizer(op) || op == KERNEL_APPLY_DIRECTION;
}
KERNEL_INLINE bool updates_weights(kernel_op op) { return optimizes(op) && !writes_direction(op); }

/* Statistics are taken by the first operation of a step that sees the summed gradient. */
KERNEL_INLINE bool can_take_statistics(kernel_op op) {
  return op == KERNEL_SUM_NORM || is_optimizer(op);
}

/* The program may have written any 16-bit weight since the last update. So a kernel that reads a
 * master weight takes the weight instead, if the master does not round to it. A kernel that is not
 * about to update that master stores it, which spares KERNEL_APPLY_DIRECTION the test. */
KERNEL_INLINE bool refreshes_masters(kernel_op op, bool wants_statistics, halay_dtype type) {
  return (is_optimizer(op) || wants_statistics) && type != HALAY_F32;
}

/* Calls adamw_update, or another row's function from kernels/math/. Every caller passes a constant
 * `op`, so only that operation's arithmetic is compiled in. */
KERNEL_INLINE weight_state optimize(kernel_op op, const kernel_coefficients *c, float adapted_lr,
                                    real g, weight_state x) {
#define UPDATE_IF_IS(name, row_op, traits)                                                         \
  if (op == (row_op)) return name##_update(c, g, x);
  FOR_EACH_OPTIMIZER(UPDATE_IF_IS)
  x.w = with_direction(c, adapted_lr, x);
  return x;
}
