/* `real` is one float, or a SIMD vector of floats in a build for an instruction set. Each header
 * below defines it with real_splat, real_fma, real_sqrt and real_min_number.
 *
 * All back ends give the same bits, because the arithmetic in this folder uses only correctly
 * rounded operations, every fused multiply-add is explicit, and the build forbids contraction. */
#pragma once

#if defined(BUILD_AVX512)
#include "kernels/cpu/simd_avx512.h"
#elif defined(BUILD_AVX2)
#include "kernels/cpu/simd_avx2.h"
#elif defined(BUILD_NEON)
#include "kernels/cpu/simd_neon.h"
#else
#include "kernels/math/real_scalar.h"
#endif

#ifndef REAL_IS_SCALAR
KERNEL_INLINE real real_round_f16(real x) { return real_from_f16(real_to_f16(x)); }
#endif
