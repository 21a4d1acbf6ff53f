/* The kernels that reduce, convert and copy. Aligned arrays of float32 and the 16-bit floats are
 * read as vectors. Other arrays, and the last 1 to 3 elements, are read one element at a time. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/vec4.cuh"

#include <math.h>
#include <type_traits>

template <class Stored> KERNEL_INLINE Stored load_as(const void *array, size_t index) {
  return __ldcs((const Stored *)array + index);
}
template <class Stored, class Value>
KERNEL_INLINE void store_as(void *array, size_t index, Value x) {
  __stcs((Stored *)array + index, (Stored)x);
}

template <class Wide>
KERNEL_INLINE Wide load_element(const void *array, halay_dtype type, size_t index) {
  switch (type) {
  case HALAY_F32: return (Wide)load_as<float>(array, index);
  case HALAY_F64: return (Wide)load_as<double>(array, index);
  case HALAY_F16:
  case HALAY_BF16: return (Wide)widen(load_as<unsigned short>(array, index), type);
  case HALAY_I8: return (Wide)(long long)load_as<signed char>(array, index);
  case HALAY_I16: return (Wide)(long long)load_as<short>(array, index);
  case HALAY_I32: return (Wide)(long long)load_as<int>(array, index);
  case HALAY_U8: return (Wide)load_as<unsigned char>(array, index);
  case HALAY_U16: return (Wide)load_as<unsigned short>(array, index);
  case HALAY_U32: return (Wide)load_as<unsigned>(array, index);
  case HALAY_BOOL: return (Wide)(load_as<unsigned char>(array, index) != 0);
  default: return (Wide)load_as<unsigned long long>(array, index);
  }
}

template <class Float>
KERNEL_INLINE void store_element(void *array, halay_dtype type, size_t index, Float x) {
  if (type == HALAY_F64) store_as<double>(array, index, x);
  if (type == HALAY_F32) store_as<float>(array, index, x);
  if (type == HALAY_F16 || type == HALAY_BF16)
    store_as<unsigned short>(array, index, narrow((float)x, type));
}

KERNEL_INLINE void store_element(void *array, halay_dtype type, size_t index, integer x) {
  if (type == HALAY_BOOL) store_as<unsigned char>(array, index, x != 0);
  if (type == HALAY_I8 || type == HALAY_U8) store_as<unsigned char>(array, index, x);
  if (type == HALAY_I16 || type == HALAY_U16) store_as<unsigned short>(array, index, x);
  if (type == HALAY_I32 || type == HALAY_U32) store_as<unsigned>(array, index, x);
  if (type == HALAY_I64 || type == HALAY_U64) store_as<unsigned long long>(array, index, x);
}

/* Overloads the functions of kernels/math/reductions.h on the compute type. */
#define OVERLOADS_FOR(Wide)                                                                        \
  KERNEL_INLINE Wide combine(const reduce_spec &spec, Wide a, Wide b) {                            \
    return combine_##Wide(spec.reduction, is_signed(spec.from), a, b);                             \
  }                                                                                                \
  KERNEL_INLINE Wide scale(const reduce_spec &spec, Wide x, double factor) {                       \
    return factor == 1 ? x : scale_##Wide(is_signed(spec.from), x, factor);                        \
  }                                                                                                \
  KERNEL_INLINE Wide divide(const reduce_spec &spec, Wide x) {                                     \
    return spec.divisor == 1 ? x : divide_##Wide(is_signed(spec.from), x, spec.divisor);           \
  }
OVERLOADS_FOR(float)
OVERLOADS_FOR(double)
OVERLOADS_FOR(integer)

KERNEL_INLINE vec4 combine(const reduce_spec &spec, vec4 a, const vec4 &b) {
#pragma unroll
  for (int k = 0; k < VEC_WIDTH; k++) a.at[k] = combine(spec, a.at[k], b.at[k]);
  return a;
}

template <class Wide> KERNEL_INLINE Wide divide_and_scale(const reduce_spec &spec, Wide x) {
  return scale(spec, divide(spec, x), spec.postscale);
}

/* Combines term(0) to term(count - 1) in the pairwise order, like a binary counter: level k holds
 * 2^k combined terms. The loops are unrolled so that the levels stay in registers. */
template <int level_count, class Term>
KERNEL_INLINE auto combine_many(const reduce_spec &spec, int count, Term term) {
  decltype(term(0)) levels[level_count] = {};
#pragma unroll 1
  for (int index = 0; index < count; index++) {
    auto carry = term(index);
    bool is_carrying = true;
#pragma unroll
    for (int level = 0; level < level_count; level++) {
      bool is_full = (index >> level & 1) != 0;
      if (is_carrying && is_full) carry = combine(spec, levels[level], carry);
      if (is_carrying && !is_full) levels[level] = carry;
      is_carrying = is_carrying && is_full;
    }
  }
  decltype(term(0)) result = {};
#pragma unroll
  for (int level = 0; level < level_count; level++) {
    bool is_lowest = (count & ((1 << level) - 1)) == 0;
    if (count >> level & 1)
      result = is_lowest ? levels[level] : combine(spec, levels[level], result);
  }
  return result;
}

/* The thread blocks that work on one array: this one's index among them, and their number. */
struct subgrid {
  unsigned index, size;
};

/* Calls consume(index, load(index)) for this thread's part of the indices below `count`. */
template <int batch, class Load, class Consume>
KERNEL_INLINE void for_each_index(subgrid own, size_t count, Load load, Consume consume) {
  constexpr size_t per_thread_block = batch * THREAD_BLOCK_SIZE;
  for_each_in_batches<batch, THREAD_BLOCK_SIZE>(own.index * per_thread_block,
                                                own.size * per_thread_block, count,
                                                (int)threadIdx.x, load, consume);
}

KERNEL_INLINE size_t first_index(subgrid own) {
  return (size_t)own.index * THREAD_BLOCK_SIZE + threadIdx.x;
}
KERNEL_INLINE size_t all_threads(subgrid own) { return (size_t)own.size * THREAD_BLOCK_SIZE; }

/* ---- The vectorized path. */

enum { VECTORS_PER_BATCH = THREAD_BLOCK_ELEMENTS / (THREAD_BLOCK_SIZE * VEC_WIDTH) };

KERNEL_INLINE raw_vec4 load_vec4(const void *array, halay_dtype type, size_t index) {
  return load(operand_at(array, type, 0), {index * VEC_WIDTH, VEC_WIDTH, true});
}

/* Multiplying by 1 changes no bit, and is cheaper than testing for it. */
KERNEL_INLINE vec4 times(vec4 x, float factor) {
#pragma unroll
  for (float &value : x.at) value *= factor;
  return x;
}

KERNEL_INLINE void store_result(const reduce_spec &spec, void *to, size_t index, vec4 x) {
  if ((spec.divisor & (spec.divisor - 1)) == 0) {
    /* The reciprocal of a power of two gives the same bits as dividing, and is much quicker. */
    x = times(x, 1 / (float)spec.divisor);
  } else {
#pragma unroll
    for (float &value : x.at) value = divide(spec, value);
  }
  store(operand_at(to, spec.to, 0), {index * VEC_WIDTH, VEC_WIDTH, true},
        times(x, (float)spec.postscale));
}

/* The vector at one index of each source. */
template <int max_sources> struct raw_terms { raw_vec4 of[max_sources]; };

template <halay_dtype from, int max_sources>
KERNEL_INLINE raw_terms<max_sources> load_terms(const strided_sources &sources, size_t index) {
  raw_terms<max_sources> terms = {};
#pragma unroll
  for (int i = 0; i < max_sources; i++)
    if (i == 0 || i < sources.count)
      terms.of[i] = load_vec4(sources.first + i * sources.stride, from, index);
  return terms;
}

template <halay_dtype from, int max_sources>
KERNEL_INLINE vec4 combine_terms(const reduce_spec &spec, int count,
                                 const raw_terms<max_sources> &terms) {
  auto term = [&](int i) { return times(widen(terms.of[i], from), (float)spec.prescale); };
  /* Sums get their own path, which does not branch on the reduction at each element. */
  if (spec.reduction <= HALAY_AVERAGE)
    return combine_pairwise<max_sources>(count, term, [](float a, float b) { return a + b; });
  return combine_pairwise<max_sources>(count, term,
                                       [&](float a, float b) { return combine(spec, a, b); });
}

enum { ANY_COUNT = 0 };

/* Returns the number of elements done. */
template <halay_dtype from, int max_sources>
KERNEL_INLINE size_t reduce_vectors(const reduce_spec &spec, const strided_sources &sources,
                                    void *to, subgrid own) {
  if (spec.to == HALAY_F64 || !sources.first || !is_aligned(operand_at(to, spec.to, 0)) ||
      !is_aligned(operand_at(sources.first, from, 0)) ||
      sources.stride % (VEC_WIDTH * width_of(from)) != 0)
    return 0;
  const size_t vectors = sources.length / VEC_WIDTH;
  if constexpr (max_sources == ANY_COUNT) {
    /* Eight sources in a row are a whole subtree, so 65,535 sources need two levels fewer. */
    constexpr int run = MAX_GPU_OPERANDS;
    for (size_t i = first_index(own); i < vectors; i += all_threads(own))
      store_result(spec, to, i,
                   combine_many<TREE_LEVELS - 2>(spec, (sources.count + run - 1) / run, [&](int n) {
                     const strided_sources rest = {sources.first + n * run * sources.stride,
                                                   sources.stride, sources.length,
                                                   sources.count - n * run};
                     return combine_terms<from>(spec, rest.count, load_terms<from, run>(rest, i));
                   }));
  } else {
    constexpr int batch = max_sources <= 2 ? VECTORS_PER_BATCH : (from == HALAY_F32 ? 1 : 2);
    for_each_index<batch>(
        own, vectors, [&](size_t i) { return load_terms<from, max_sources>(sources, i); },
        [&](size_t i, const raw_terms<max_sources> &terms) {
          store_result(spec, to, i, combine_terms<from>(spec, sources.count, terms));
        });
  }
  return vectors * VEC_WIDTH;
}

/* ---- The kernels. Each is compiled for one type `from`; HALAY_I64 stands for all integers. */

template <halay_dtype from>
using wide_type = std::conditional_t<(from < HALAY_F64), float,
                                     std::conditional_t<from == HALAY_F64, double, integer>>;

template <halay_dtype from>
KERNEL_INLINE wide_type<from> load_term(const reduce_spec &spec, const void *array, size_t index) {
  return scale(spec,
               load_element<wide_type<from>>(array, from > HALAY_F64 ? spec.from : from, index),
               spec.prescale);
}

template <halay_dtype from, int max_sources>
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    reduce_kernel(const __grid_constant__ cuda_reduce_args args) {
  const subgrid own = {blockIdx.x, gridDim.x};
  const strided_sources &sources = args.sources;
  size_t done = 0;
  if constexpr (from < HALAY_F64)
    done = reduce_vectors<from, max_sources>(args.spec, sources, args.to, own);
  for (size_t i = done + first_index(own); i < sources.length; i += all_threads(own)) {
    auto x = combine_many<TREE_LEVELS>(args.spec, sources.count, [&](int source) {
      return load_term<from>(args.spec, sources.first + source * sources.stride, i);
    });
    store_element(args.to, args.spec.to, i, divide_and_scale(args.spec, x));
  }
}

/* Each segment has its own thread blocks, so one launch can pack many small tensors. */
KERNEL_INLINE segment own_segment(const cuda_convert_args &args, subgrid &own) {
  int index = 0;
  for (int step = MAX_SEGMENTS / 2; step > 0; step /= 2)
    if (index + step < args.count && args.first_thread_block[index + step] <= blockIdx.x)
      index += step;
  own = {blockIdx.x - args.first_thread_block[index],
         args.first_thread_block[index + 1] - args.first_thread_block[index]};
  return args.segments[index];
}

template <halay_dtype from>
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    convert_kernel(const __grid_constant__ cuda_convert_args args) {
  subgrid own = {};
  const segment elements = own_segment(args, own);
  size_t done = 0;
  if constexpr (from < HALAY_F64)
    done = reduce_vectors<from, 1>(args.spec, {(const char *)elements.from, 0, elements.length, 1},
                                   elements.to, own);
  for (size_t i = done + first_index(own); i < elements.length; i += all_threads(own)) {
    wide_type<from> x = 0;
    if (elements.from)
      x = divide_and_scale(args.spec, load_term<from>(args.spec, elements.from, i));
    store_element(elements.to, args.spec.to, i, x);
  }
}

/* All threads that find a non-finite value write the same 1, so they need no atomic. */
template <halay_dtype from>
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    non_finite_kernel(const __grid_constant__ cuda_reduce_args args) {
  const subgrid own = {blockIdx.x, gridDim.x};
  const char *values = args.sources.first;
  const size_t vectors =
      is_aligned(operand_at(values, from, 0)) ? args.sources.length / VEC_WIDTH : 0;
  float zero_or_nan = 0;
  for_each_index<VECTORS_PER_BATCH>(
      own, vectors, [&](size_t i) { return load_vec4(values, from, i); },
      [&](size_t, const raw_vec4 &raw) {
#pragma unroll
        for (float x : widen(raw, from).at) zero_or_nan = fmaf(x, 0, zero_or_nan);
      });
  for (size_t i = vectors * VEC_WIDTH + first_index(own); i < args.sources.length;
       i += all_threads(own))
    zero_or_nan = fmaf(load_element<float>(values, from, i), 0, zero_or_nan);
  if (zero_or_nan != 0) store_as<unsigned>(args.to, 0, 1);
}

/* Returns the number of bytes done. */
template <class Word>
KERNEL_INLINE size_t copy_words(const segment &bytes, subgrid own, size_t done) {
  const char *from = bytes.from ? (const char *)bytes.from + done : nullptr;
  char *to = (char *)bytes.to + done;
  if (((uintptr_t)from | (uintptr_t)to) % sizeof(Word) != 0) return done;
  size_t words = (bytes.length - done) / sizeof(Word);
  for_each_index<THREAD_BLOCK_BYTES / (THREAD_BLOCK_SIZE * sizeof(uint4))>(
      own, words, [&](size_t i) { return from ? load_as<Word>(from, i) : Word{}; },
      [&](size_t i, Word word) { __stcs((Word *)to + i, word); });
  return done + words * sizeof(Word);
}

static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    copy_kernel(const __grid_constant__ cuda_convert_args args) {
  subgrid own = {};
  const segment bytes = own_segment(args, own);
  size_t done = copy_words<uint4>(bytes, own, 0);
  done = copy_words<unsigned>(bytes, own, done);
  copy_words<unsigned char>(bytes, own, done);
}
