#pragma once

#include "kernels/inline.h"

#include <arm_neon.h>
#include <stdbool.h>
#include <stddef.h>

typedef float32x4_t real;
enum { LANES = 4 };
#define RUN_KERNEL cpu_run_neon

KERNEL_INLINE real real_splat(float x) { return vdupq_n_f32(x); }
KERNEL_INLINE real real_fma(real a, real b, real c) { return vfmaq_f32(c, a, b); }
KERNEL_INLINE real real_sqrt(real x) { return vsqrtq_f32(x); }
KERNEL_INLINE real real_min_number(real a, real b) { return vminnmq_f32(a, b); }

KERNEL_INLINE bool all_equal(real a, real b) { return vminvq_u32(vceqq_f32(a, b)) != 0; }
KERNEL_INLINE real if_equal(real a, real b, real then, real otherwise) {
  return vbslq_f32(vceqq_f32(a, b), then, otherwise);
}

KERNEL_INLINE float fold_vector(real x) { return (x[0] + x[2]) + (x[1] + x[3]); }

KERNEL_INLINE real load_all(const float *from) { return vld1q_f32(from); }
KERNEL_INLINE void store_all(float *to, real x) { vst1q_f32(to, x); }
KERNEL_INLINE real load_some(const float *from, size_t count) {
  return (real){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
KERNEL_INLINE void store_some(float *to, real x, size_t count) {
  for (size_t lane = 0; lane < count; lane++) to[lane] = x[lane];
}
/* Arm's server cores notice runs of whole-line stores, and bypass the cache on their own. */
KERNEL_INLINE void stream_all(float *to, real x) { vst1q_f32(to, x); }
KERNEL_INLINE void stream_fence(void) {}

typedef uint16x4_t real16;

KERNEL_INLINE real real_from_f16(real16 x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
KERNEL_INLINE real16 real_to_f16(real x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
KERNEL_INLINE real real_from_bf16(real16 x) { return vreinterpretq_f32_u32(vshll_n_u16(x, 16)); }
KERNEL_INLINE real16 real_to_bf16(real x) {
  uint32x4_t bits = vreinterpretq_u32_f32(x);
  bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return vmovn_u32(vbslq_u32(vceqq_f32(x, x), bits, vdupq_n_u32(0x7fff)));
}
KERNEL_INLINE void stream_real16(void *to, real16 x) { vst1_u16(to, x); }
