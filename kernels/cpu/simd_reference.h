#ifndef HALAY_KERNELS_CPU_SIMD_REFERENCE_H
#define HALAY_KERNELS_CPU_SIMD_REFERENCE_H

#include "kernels/real_scalar.h"

#include <stddef.h>

enum { LANES = 1 };

KERNEL_INLINE float fold_vector(real x) { return x; }

KERNEL_INLINE real load_all(const float *from) { return *from; }
KERNEL_INLINE void store_all(float *to, real x) { *to = x; }
KERNEL_INLINE real load_some(const float *from, size_t count) { return count ? *from : 0; }
KERNEL_INLINE void store_some(float *to, real x, size_t count) {
  if (count) *to = x;
}
KERNEL_INLINE void stream_all(float *to, real x) { *to = x; }
KERNEL_INLINE void stream_fence(void) {}

#endif
