#ifndef HALAY_KERNELS_CPU_SIMD_AVX2_H
#define HALAY_KERNELS_CPU_SIMD_AVX2_H

#include "kernels/inline.h"

#include <immintrin.h>
#include <stddef.h>

typedef __m256 real;
enum { LANES = 8 };

KERNEL_INLINE real real_splat(float x) { return _mm256_set1_ps(x); }
KERNEL_INLINE real real_fma(real a, real b, real c) { return _mm256_fmadd_ps(a, b, c); }
KERNEL_INLINE real real_sqrt(real x) { return _mm256_sqrt_ps(x); }
KERNEL_INLINE real real_round_f16(real x) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

KERNEL_INLINE __m256i first_lanes(size_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

KERNEL_INLINE float fold_vector(real x) {
  __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

KERNEL_INLINE real load_all(const float *from) { return _mm256_loadu_ps(from); }
KERNEL_INLINE void store_all(float *to, real x) { _mm256_storeu_ps(to, x); }
KERNEL_INLINE real load_some(const float *from, size_t count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
KERNEL_INLINE void store_some(float *to, real x, size_t count) {
  _mm256_maskstore_ps(to, first_lanes(count), x);
}
KERNEL_INLINE void stream_all(float *to, real x) { _mm256_stream_ps(to, x); }
KERNEL_INLINE void stream_fence(void) { _mm_sfence(); }

#endif
