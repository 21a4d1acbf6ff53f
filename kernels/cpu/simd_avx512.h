#ifndef HALAY_KERNELS_CPU_SIMD_AVX512_H
#define HALAY_KERNELS_CPU_SIMD_AVX512_H

#include "kernels/inline.h"

#include <immintrin.h>
#include <stddef.h>

typedef __m512 real;
enum { LANES = 16 };

KERNEL_INLINE real real_splat(float x) { return _mm512_set1_ps(x); }
KERNEL_INLINE real real_fma(real a, real b, real c) { return _mm512_fmadd_ps(a, b, c); }
KERNEL_INLINE real real_sqrt(real x) { return _mm512_sqrt_ps(x); }
KERNEL_INLINE real real_round_f16(real x) {
  return _mm512_cvtph_ps(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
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

#endif
