/* Converts float16 and bfloat16 to and from float32. Narrowing rounds to nearest, ties to even. */
#pragma once

#include "kernels/inline.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

KERNEL_INLINE uint32_t bits_of(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

KERNEL_INLINE float float_of(uint32_t bits) {
  float x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}

KERNEL_INLINE float from_bf16(uint16_t bits) { return float_of((uint32_t)bits << 16); }

KERNEL_INLINE uint16_t to_bf16(float x) {
  uint32_t bits = bits_of(x);
  uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : rounded);
}

KERNEL_INLINE float from_f16(uint16_t bits) {
  uint32_t size = bits & 0x7fffU;
  float x = size < 0x400 ? (float)size * 0x1p-24F : float_of((size << 13) + ((127 - 15) << 23));
  if (size >= 0x7c00) x = size > 0x7c00 ? NAN : INFINITY;
  return bits & 0x8000 ? -x : x;
}

KERNEL_INLINE uint16_t to_f16(float x) {
  uint32_t bits = bits_of(fabsf(x));
  uint32_t size = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  /* Adding 0.5 rounds x to a multiple of 2^-24, which is the spacing of float16 subnormals. */
  if (fabsf(x) < 0x1p-14F) size = bits_of(fabsf(x) + 0.5F) - bits_of(0.5F);
  if (!(fabsf(x) < 65520)) size = isnan(x) ? 0x7fff : 0x7c00;
  return (uint16_t)((bits_of(x) >> 16 & 0x8000) | size);
}

KERNEL_INLINE void widen_f16(float *to, const uint16_t *from, size_t length) {
  size_t i = 0;
#if defined(__F16C__)
  for (; i + 8 <= length; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
#elif defined(__aarch64__)
  for (; i + 4 <= length; i += 4)
    vst1q_f32(to + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + i))));
#endif
  for (; i < length; i++) to[i] = from_f16(from[i]);
}

KERNEL_INLINE void narrow_f16(uint16_t *to, const float *from, size_t length) {
  size_t i = 0;
#if defined(__F16C__)
  for (; i + 8 <= length; i += 8)
    _mm_storeu_si128((__m128i *)(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  for (; i + 4 <= length; i += 4)
    vst1_u16(to + i, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(from + i))));
#endif
  for (; i < length; i++) to[i] = to_f16(from[i]); /* NOLINT(*CallAndMessage) */
}
