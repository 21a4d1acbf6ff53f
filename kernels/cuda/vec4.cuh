/* Vectorized loads and stores of four elements of any type, and the loops that keep the loads in
 * flight together. A pass uses each element once, so every access has the streaming cache hint. */
#pragma once

#include "kernels/inline.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <halay/dtype.h>
#include <stdint.h>

enum { VEC_WIDTH = 4 };

struct vec4 {
  float at[VEC_WIDTH];
};

/* A vec4's bits as they lie in memory. Four 16-bit elements fill only the first two words. */
struct raw_vec4 {
  unsigned words[VEC_WIDTH];
};

/* A block's elements in one array. */
struct operand {
  char *start;
  halay_dtype type;
};

/* `count` elements from `first` on. `is_whole` means four elements, aligned in every array. */
struct extent {
  size_t first;
  int count;
  bool is_whole;
};

KERNEL_INLINE int width_of(halay_dtype type) { return type == HALAY_F32 ? 4 : 2; }

KERNEL_INLINE operand operand_at(const void *array, halay_dtype type, uint64_t index) {
  return {(char *)array + index * width_of(type), type};
}

KERNEL_INLINE bool is_aligned(operand array) {
  return ((uintptr_t)array.start & (VEC_WIDTH * width_of(array.type) - 1)) == 0;
}

KERNEL_INLINE bool is_vector_access(operand array, extent where) {
  return where.is_whole || (where.count == VEC_WIDTH && is_aligned(array));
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

/* From sm_80 on this is one instruction, where narrowing each and packing them takes three. */
KERNEL_INLINE unsigned narrow_pair(float low, float high, halay_dtype type) {
  if (type == HALAY_BF16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (unsigned)pair.y << 16;
  }
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | (unsigned)pair.y << 16;
}

KERNEL_INLINE vec4 widen(const raw_vec4 &raw, halay_dtype type) {
  const unsigned *words = raw.words;
  if (type == HALAY_F32)
    return {{__uint_as_float(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]),
             __uint_as_float(words[3])}};
  return {{widen(words[0], type), widen(words[0] >> 16, type), widen(words[1], type),
           widen(words[1] >> 16, type)}};
}

/* The caller widens later, since that waits for the load. Elements past the count are zero. */
KERNEL_INLINE raw_vec4 load(operand from, extent where) {
  const unsigned *floats = (const unsigned *)from.start + where.first;
  const unsigned short *shorts = (const unsigned short *)from.start + where.first;
  if (is_vector_access(from, where) && from.type == HALAY_F32) {
    uint4 x = __ldcs((const uint4 *)floats);
    return {{x.x, x.y, x.z, x.w}};
  }
  if (is_vector_access(from, where)) {
    uint2 pairs = __ldcs((const uint2 *)shorts);
    return {{pairs.x, pairs.y}};
  }
  raw_vec4 x = {};
#pragma unroll
  for (int k = 0; k < VEC_WIDTH; k++) {
    if (k < where.count && from.type == HALAY_F32) x.words[k] = __ldcs(floats + k);
    if (k < where.count && from.type != HALAY_F32)
      x.words[k / 2] |= (unsigned)__ldcs(shorts + k) << k % 2 * 16;
  }
  return x;
}

/* Both 16-bit types load alike, so naming one of them leaves out the code for float32. */
KERNEL_INLINE raw_vec4 load_16_bit(operand from, extent where) {
  return load({from.start, HALAY_BF16}, where);
}

/* Copies each 16-bit weight over a master that does not round to it, and returns whether there may
 * have been one. Nearly always there is none, which the packed bits show in a few instructions. */
KERNEL_INLINE bool refresh(vec4 &master, const raw_vec4 &weights, halay_dtype type) {
  const raw_vec4 packed = {{narrow_pair(master.at[0], master.at[1], type),
                            narrow_pair(master.at[2], master.at[3], type)}};
  if (packed.words[0] == weights.words[0] && packed.words[1] == weights.words[1]) return false;
  const vec4 rounded = widen(packed, type);
  const vec4 weight = widen(weights, type);
#pragma unroll
  for (int k = 0; k < VEC_WIDTH; k++)
    if (rounded.at[k] != weight.at[k]) master.at[k] = weight.at[k];
  return true;
}

KERNEL_INLINE void store(operand to, extent where, const vec4 &x) {
  float *floats = (float *)to.start + where.first;
  unsigned short *shorts = (unsigned short *)to.start + where.first;
  if (is_vector_access(to, where) && to.type == HALAY_F32) {
    __stcs((float4 *)floats, float4{x.at[0], x.at[1], x.at[2], x.at[3]});
  } else if (is_vector_access(to, where)) {
    __stcs((uint2 *)shorts,
           uint2{narrow_pair(x.at[0], x.at[1], to.type), narrow_pair(x.at[2], x.at[3], to.type)});
  } else {
#pragma unroll
    for (int k = 0; k < VEC_WIDTH; k++) {
      if (k < where.count && to.type == HALAY_F32) __stcs(floats + k, x.at[k]);
      if (k < where.count && to.type != HALAY_F32)
        __stcs(shorts + k, (unsigned short)narrow(x.at[k], to.type));
    }
  }
}

/* Combines term(0) to term(count - 1), or term(0) alone if the count is 0, as the pairwise tree of
 * kernels/args.h. The loops are unrolled so that the terms stay in registers. */
template <int max_count, class Term, class Combine>
KERNEL_INLINE vec4 combine_pairwise(int count, Term term, Combine combine) {
  vec4 terms[max_count];
#pragma unroll
  for (int i = 0; i < max_count; i++) terms[i] = term(i);
#pragma unroll
  for (int gap = 1; gap < max_count; gap *= 2)
#pragma unroll
    for (int i = 0; i + gap < max_count; i += 2 * gap)
#pragma unroll
      for (int k = 0; k < VEC_WIDTH; k++)
        if (i + gap < count) terms[i].at[k] = combine(terms[i].at[k], terms[i + gap].at[k]);
  return terms[0];
}

/* Calls consume(index, load(index)) for this thread's indices below `end`, in rising order. Batches
 * begin at `start`, `step` apart. In each, the thread has `size` indices, `gap` apart from `own`
 * on.
 *
 * A thread stalls at the first use of a loaded value, and no load can move above a store, so all of
 * a batch's loads are issued before any is consumed. Each index has its own bounds test. A short
 * batch therefore still issues its loads together, and the compiler cannot move the first index's
 * arithmetic in among them. */
template <int size, int gap, class Index, class Load, class Consume>
KERNEL_INLINE void for_each_in_batches(Index start, Index step, Index end, int own, Load load,
                                       Consume consume) {
#pragma unroll 1
  for (; start < end; start += step) {
    const int left = (end - start < size * gap ? (int)(end - start) : size * gap) - own;
    const size_t first = (size_t)start + (unsigned)own;
    decltype(load(first)) loaded[size] = {};
#pragma unroll
    for (int i = 0; i < size; i++)
      if (i * gap < left) loaded[i] = load(first + i * gap);
#pragma unroll
    for (int i = 0; i < size; i++)
      if (i * gap < left) consume(first + i * gap, loaded[i]);
  }
}

/* `threads` threads share a block of `length` elements. This calls consume(extent, load(extent))
 * for this thread's vectors, in rising order. Whole vectors are loaded in batches. A partial last
 * vector, and all vectors of an unaligned block, are loaded one at a time. */
template <int batch, int threads, class Load, class Consume>
KERNEL_INLINE void for_each_vec4(int thread, int length, bool is_aligned, Load load,
                                 Consume consume) {
  constexpr int row = threads * VEC_WIDTH;
  const int whole = is_aligned ? length & -VEC_WIDTH : 0;
  for_each_in_batches<batch, row>(
      0, batch * row, whole, thread * VEC_WIDTH,
      [&](size_t first) {
        return load({first, VEC_WIDTH, true});
      },
      [&](size_t first, const auto &loaded) {
        consume({first, VEC_WIDTH, true}, loaded);
      });
#pragma unroll 1
  for (int first = whole + ((thread * VEC_WIDTH - whole) & (row - 1)); first < length;
       first += row) {
    const extent where = {(size_t)first, length - first < VEC_WIDTH ? length - first : VEC_WIDTH,
                          false};
    consume(where, load(where));
  }
}
