#pragma once

#include "kernels/inline.h"

#include <immintrin.h>
#include <stdbool.h>
#include <stddef.h>

typedef __m512 real;
enum { LANES = 16 };
#define RUN_KERNEL cpu_run_avx512

KERNEL_INLINE real real_splat(float x) { return _mm512_set1_ps(x); }
KERNEL_INLINE real real_fma(real a, real b, real c) { return _mm512_fmadd_ps(a, b, c); }
KERNEL_INLINE real real_sqrt(real x) { return _mm512_sqrt_ps(x); }
KERNEL_INLINE real real_min_number(real a, real b) { return _mm512_min_ps(a, b); }

KERNEL_INLINE bool all_equal(real a, real b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ) == 0; }
KERNEL_INLINE real if_equal(real a, real b, real then, real otherwise) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ), then, otherwise);
}

KERNEL_INLINE __mmask16 first_lanes(size_t count) { return (__mmask16)((1U << count) - 1); }

KERNEL_INLINE float fold_vector(real x) {
  x += _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(1, 0, 3, 2));
  __m128 four = _mm512_castps512_ps128(x) + _mm512_extractf32x4_ps(x, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

KERNEL_INLINE real load_all(const float *from) { return _mm512_loadu_ps(from); }
KERNEL_INLINE void store_all(float *to, real x) { _mm512_storeu_ps(to, x); }
KERNEL_INLINE real load_some(const float *from, size_t count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
KERNEL_INLINE void store_some(float *to, real x, size_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
KERNEL_INLINE void stream_all(float *to, real x) { _mm512_stream_ps(to, x); }
KERNEL_INLINE void stream_fence(void) { _mm_sfence(); }

typedef __m256i real16;

KERNEL_INLINE real real_from_f16(real16 x) { return _mm512_cvtph_ps(x); }
KERNEL_INLINE real16 real_to_f16(real x) {
  return _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
KERNEL_INLINE real real_from_bf16(real16 x) {
  return (real)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16);
}
KERNEL_INLINE real16 real_to_bf16(real x) {
  __m512i bits = _mm512_add_epi32((__m512i)x, _mm512_set1_epi32(0x7fff));
  __mmask16 is_odd = _mm512_test_epi32_mask((__m512i)x, _mm512_set1_epi32(0x10000));
  bits = _mm512_mask_add_epi32(bits, is_odd, bits, _mm512_set1_epi32(1));
  __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
  return _mm512_cvtepi32_epi16(
      _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fff), is_number, bits, 16));
}
KERNEL_INLINE void stream_real16(void *to, real16 x) { _mm256_stream_si256(to, x); }
