/* Picks the vector type for this compilation of loops.c. Beside what formulas.h needs, each header
 * gives LANES, whole and partial loads and stores, a store that bypasses the cache, and a sum of
 * lanes that folds them in halves. A partial load fills the other lanes with zero. `halves` holds
 * LANES 16-bit floats; narrowing to them rounds to the nearest, ties to even. */
#ifndef HALAY_KERNELS_CPU_SIMD_H
#define HALAY_KERNELS_CPU_SIMD_H

#if defined(BUILD_AVX512)
#include "kernels/cpu/simd_avx512.h"
#define RUN_KERNEL cpu_run_avx512
#elif defined(BUILD_AVX2)
#include "kernels/cpu/simd_avx2.h"
#define RUN_KERNEL cpu_run_avx2
#elif defined(BUILD_NEON)
#include "kernels/cpu/simd_neon.h"
#define RUN_KERNEL cpu_run_neon
#else
#include "kernels/cpu/simd_reference.h"
#define RUN_KERNEL cpu_run_reference
#endif

#endif
