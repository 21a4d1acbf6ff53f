/* Detection of NaN and infinity, and the checksum that compares replicas. */
#pragma once

#include "kernels/ops.h"

#include <math.h>

/* Returns 0 if x is finite, and otherwise NaN, which survives any sum. Testing a norm would not
 * work, because finite values can overflow it. */
KERNEL_INLINE real zero_if_finite(real x) { return x * real_splat(0); }

KERNEL_INLINE real one_if_not_finite(real x) {
  return real_min_number(zero_if_finite(x), real_splat(1));
}

/* The smallest float32 that rounds to infinity in `type`. bfloat16 counts as float32, although it
 * lacks the top 0.2% of that range. */
KERNEL_INLINE float first_overflow_in(halay_dtype type) {
  return type == HALAY_F16 ? 65520.0F : INFINITY;
}

/* A non-finite gradient, m or u makes the weight non-finite. An infinite v needs its own test,
 * because it only makes every later update of that weight zero. */
KERNEL_INLINE bool wrote_non_finite(kernel_op op, float first_overflow, float w, float v) {
  return (updates_weights(op) && !(fabsf(w) < first_overflow)) ||
         (uses_v(op) && !(fabsf(v) < INFINITY));
}

/* One element's term of the checksum. The sum wraps, so terms may be added in any order. The hash
 * is invertible, so any change to one element changes the sum. The hash is not linear, so changes
 * to many elements, such as filling them with another constant, cancel only by chance. */
KERNEL_INLINE uint32_t checksum_term(uint32_t bits, uint32_t position) {
  uint32_t x = bits + position * 0x9e3779b1U;
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

/* Finds the array that a checksum reads, and returns where the block starts in it. */
KERNEL_INLINE size_t checksum_input(kernel_op op, const kernel_tables *tables,
                                    const kernel_tensor *tensor, const kernel_block *block,
                                    const void **array) {
  *array = op == KERNEL_CHECKSUM ? tensor->weights : tensor->grad;
  if (*array) return block->flat - tensor->flat;
  *array = tables->zeros;
  return 0;
}
