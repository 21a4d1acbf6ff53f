#pragma once

#include "kernels/inline.h"

#include <math.h>

/* The CUDA kernels are the only C++, whether for a GPU or under emulation. */
#ifdef __cplusplus
#include <cuda_fp16.h>
#endif

typedef float real;
#define REAL_IS_SCALAR

KERNEL_INLINE real real_splat(float x) { return x; }
KERNEL_INLINE real real_fma(real a, real b, real c) { return fmaf(a, b, c); }
KERNEL_INLINE real real_sqrt(real x) { return sqrtf(x); }

/* Returns `b` if `a` is NaN. */
KERNEL_INLINE real real_min_number(real a, real b) { return a < b ? a : b; }

/* Rounds to the nearest float16, ties to even. */
KERNEL_INLINE real real_round_f16(real x) {
#ifdef __cplusplus
  return __half2float(__float2half_rn(x));
#else
  const float first_overflow = 65520.0F;
  if (isnan(x)) return x;
  if (fabsf(x) >= first_overflow) return copysignf(INFINITY, x);
  int exponent = 0;
  frexpf(x, &exponent);
  int last_place = (exponent < -13 ? -13 : exponent) - 11;
  return ldexpf(rintf(ldexpf(x, -last_place)), last_place);
#endif
}
