/* The scalar version of what every simd_*.h defines. fold_vector adds the upper half of the lanes
 * to the lower until one is left. load_some zeroes the other lanes, and stream_* bypass the cache.
 * `real16` holds LANES 16-bit floats. Narrowing rounds to the nearest, ties to even. */
#pragma once

#include "kernels/cpu/float16.h"
#include "kernels/math/real_scalar.h"

#include <stdbool.h>
#include <stddef.h>

enum { LANES = 1 };
#define RUN_KERNEL cpu_run_reference

KERNEL_INLINE bool all_equal(real a, real b) { return a == b; }
KERNEL_INLINE real if_equal(real a, real b, real then, real otherwise) {
  return a == b ? then : otherwise;
}

KERNEL_INLINE float fold_vector(real x) { return x; }

/* NOLINTNEXTLINE(*UndefReturn): the analyzer lets two calls of takes_norms disagree */
KERNEL_INLINE real load_all(const float *from) { return *from; }
KERNEL_INLINE void store_all(float *to, real x) { *to = x; }
KERNEL_INLINE real load_some(const float *from, size_t count) { return count ? *from : 0; }
KERNEL_INLINE void store_some(float *to, real x, size_t count) {
  if (count) *to = x;
}
KERNEL_INLINE void stream_all(float *to, real x) { *to = x; }
KERNEL_INLINE void stream_fence(void) {}

typedef uint16_t real16;

KERNEL_INLINE real real_from_f16(real16 x) { return from_f16(x); }
KERNEL_INLINE real16 real_to_f16(real x) { return to_f16(x); }
KERNEL_INLINE real real_from_bf16(real16 x) { return from_bf16(x); }
KERNEL_INLINE real16 real_to_bf16(real x) { return to_bf16(x); }
KERNEL_INLINE void stream_real16(void *to, real16 x) { *(real16 *)to = x; }
