#pragma once

#include "kernels/inline.h"

#include <immintrin.h>
#include <stdbool.h>
#include <stddef.h>

typedef __m256 real;
enum { LANES = 8 };
#define RUN_KERNEL cpu_run_avx2

KERNEL_INLINE real real_splat(float x) { return _mm256_set1_ps(x); }
KERNEL_INLINE real real_fma(real a, real b, real c) { return _mm256_fmadd_ps(a, b, c); }
KERNEL_INLINE real real_sqrt(real x) { return _mm256_sqrt_ps(x); }
KERNEL_INLINE real real_min_number(real a, real b) { return _mm256_min_ps(a, b); }

KERNEL_INLINE bool all_equal(real a, real b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ)) == 0;
}
KERNEL_INLINE real if_equal(real a, real b, real then, real otherwise) {
  return _mm256_blendv_ps(then, otherwise, _mm256_cmp_ps(a, b, _CMP_NEQ_UQ));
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

typedef __m128i real16;

KERNEL_INLINE real real_from_f16(real16 x) { return _mm256_cvtph_ps(x); }
KERNEL_INLINE real16 real_to_f16(real x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
KERNEL_INLINE real real_from_bf16(real16 x) {
  return (real)_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16);
}
KERNEL_INLINE real16 real_to_bf16(real x) {
  const __m256i below_half = _mm256_set1_epi32(0x7fff);
  __m256i odd = _mm256_srli_epi32((__m256i)x, 16) & _mm256_set1_epi32(1);
  __m256i bits = _mm256_add_epi32(_mm256_add_epi32((__m256i)x, below_half), odd);
  bits = _mm256_blendv_epi8(_mm256_srli_epi32(bits, 16), below_half,
                            (__m256i)_mm256_cmp_ps(x, x, _CMP_UNORD_Q));
  return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}
KERNEL_INLINE void stream_real16(void *to, real16 x) { _mm_stream_si128(to, x); }
