/* Loading and storing four neighbouring elements of any type, as floats. Each is used once in a
 * pass, so every access carries the streaming hint. */
#ifndef HALAY_KERNELS_CUDA_QUADS_CUH
#define HALAY_KERNELS_CUDA_QUADS_CUH

#include "kernels/inline.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <halay/dtype.h>
#include <stdint.h>

enum { QUAD = 4 };

struct quad {
  float at[QUAD];
};

/* A block's elements in one array. */
struct operand {
  char *start;
  halay_dtype type;
};

/* Elements `first` to `first + count`. A whole one has all four, and is aligned in every array. */
struct extent {
  int first, count;
  bool is_whole;
};

KERNEL_INLINE int width_of(halay_dtype type) { return type == HALAY_F32 ? 4 : 2; }

KERNEL_INLINE operand operand_at(const void *array, halay_dtype type, uint64_t index) {
  return {(char *)array + index * width_of(type), type};
}

KERNEL_INLINE bool is_aligned(operand array) {
  return ((uintptr_t)array.start & (QUAD * width_of(array.type) - 1)) == 0;
}

KERNEL_INLINE bool is_one_access(operand array, extent where) {
  return where.is_whole || (where.count == QUAD && is_aligned(array));
}

KERNEL_INLINE float widen(unsigned bits, halay_dtype type) {
  if (type == HALAY_BF16) return __uint_as_float(bits << 16);
  __half_raw raw;
  raw.x = (unsigned short)bits;
  return __half2float(__half(raw));
}

KERNEL_INLINE unsigned narrow(float x, halay_dtype type) {
  if (type == HALAY_BF16) return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x;
  return __half_raw(__float2half_rn(x)).x;
}

/* Elements past the count are zero. */
KERNEL_INLINE quad load(operand from, extent where) {
  const char *at = from.start + where.first * width_of(from.type);
  if (is_one_access(from, where) && from.type == HALAY_F32) {
    float4 x = __ldcs((const float4 *)at);
    return {{x.x, x.y, x.z, x.w}};
  }
  if (is_one_access(from, where)) {
    uint2 pairs = __ldcs((const uint2 *)at);
    return {{widen(pairs.x, from.type), widen(pairs.x >> 16, from.type), widen(pairs.y, from.type),
             widen(pairs.y >> 16, from.type)}};
  }
  quad x = {};
#pragma unroll
  for (int k = 0; k < QUAD; k++)
    if (k < where.count)
      x.at[k] = from.type == HALAY_F32 ? __ldcs((const float *)at + k)
                                       : widen(__ldcs((const unsigned short *)at + k), from.type);
  return x;
}

KERNEL_INLINE void store(operand to, extent where, const quad &x) {
  char *at = to.start + where.first * width_of(to.type);
  if (is_one_access(to, where) && to.type == HALAY_F32) {
    __stcs((float4 *)at, float4{x.at[0], x.at[1], x.at[2], x.at[3]});
  } else if (is_one_access(to, where)) {
    __stcs((uint2 *)at, uint2{narrow(x.at[0], to.type) | narrow(x.at[1], to.type) << 16,
                              narrow(x.at[2], to.type) | narrow(x.at[3], to.type) << 16});
  } else {
#pragma unroll
    for (int k = 0; k < QUAD; k++) {
      if (k < where.count && to.type == HALAY_F32) __stcs((float *)at + k, x.at[k]);
      if (k < where.count && to.type != HALAY_F32)
        __stcs((unsigned short *)at + k, (unsigned short)narrow(x.at[k], to.type));
    }
  }
}

#endif
