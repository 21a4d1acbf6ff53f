/* The arithmetic that finds NaN and infinity, and that of the checksum which compares replicas. */
#ifndef HALAY_KERNELS_MATH_CHECKS_H
#define HALAY_KERNELS_MATH_CHECKS_H

#include "kernels/ops.h"

#include <math.h>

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
KERNEL_INLINE bool wrote_non_finite(kernel_op op, float first_overflow, float w, float v) {
  return (updates_weights(op) && !(fabsf(w) < first_overflow)) ||
         (uses_v(op) && !(fabsf(v) < INFINITY));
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

#endif
