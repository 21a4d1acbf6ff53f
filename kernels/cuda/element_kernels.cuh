/* The arithmetic of kernels/elements.h, with a thread for each element. */
#ifndef HALAY_KERNELS_CUDA_ELEMENT_KERNELS_CUH
#define HALAY_KERNELS_CUDA_ELEMENT_KERNELS_CUH

#include "kernels/cuda/launch.h"
#include "kernels/cuda/quads.cuh"

template <class Stored> KERNEL_INLINE Stored load_as(const void *array, size_t index) {
  return __ldcs((const Stored *)array + index);
}
template <class Stored, class Value>
KERNEL_INLINE void store_as(void *array, size_t index, Value x) {
  __stcs((Stored *)array + index, (Stored)x);
}

template <class Lane>
KERNEL_INLINE Lane load_element(const void *array, halay_dtype type, size_t index) {
  switch (type) {
  case HALAY_F32: return (Lane)load_as<float>(array, index);
  case HALAY_F64: return (Lane)load_as<double>(array, index);
  case HALAY_F16:
  case HALAY_BF16: return (Lane)widen(load_as<unsigned short>(array, index), type);
  case HALAY_I8: return (Lane)(long long)load_as<signed char>(array, index);
  case HALAY_I16: return (Lane)(long long)load_as<short>(array, index);
  case HALAY_I32: return (Lane)(long long)load_as<int>(array, index);
  case HALAY_U8: return (Lane)load_as<unsigned char>(array, index);
  case HALAY_U16: return (Lane)load_as<unsigned short>(array, index);
  case HALAY_U32: return (Lane)load_as<unsigned>(array, index);
  case HALAY_BOOL: return (Lane)(load_as<unsigned char>(array, index) != 0);
  default: return (Lane)load_as<unsigned long long>(array, index);
  }
}

KERNEL_INLINE void store_element(void *array, halay_dtype type, size_t index, double x) {
  if (type == HALAY_F64) store_as<double>(array, index, x);
  if (type == HALAY_F32) store_as<float>(array, index, x);
  if (type == HALAY_F16 || type == HALAY_BF16)
    store_as<unsigned short>(array, index, narrow((float)x, type));
}

KERNEL_INLINE void store_element(void *array, halay_dtype type, size_t index, float x) {
  if (type == HALAY_F64) store_as<double>(array, index, x);
  if (type == HALAY_F32) store_as<float>(array, index, x);
  if (type == HALAY_F16 || type == HALAY_BF16)
    store_as<unsigned short>(array, index, narrow(x, type));
}

KERNEL_INLINE void store_element(void *array, halay_dtype type, size_t index, integer x) {
  if (type == HALAY_BOOL) store_as<unsigned char>(array, index, x != 0);
  if (type == HALAY_I8 || type == HALAY_U8) store_as<unsigned char>(array, index, x);
  if (type == HALAY_I16 || type == HALAY_U16) store_as<unsigned short>(array, index, x);
  if (type == HALAY_I32 || type == HALAY_U32) store_as<unsigned>(array, index, x);
  if (type == HALAY_I64 || type == HALAY_U64) store_as<unsigned long long>(array, index, x);
}

/* The formulas under one name for all lanes. */
#define LANE_FORMULAS(Lane)                                                                        \
  KERNEL_INLINE Lane combine(const formula &how, Lane a, Lane b) {                                 \
    return combine_##Lane(how.reduction, is_signed(how.from), a, b);                               \
  }                                                                                                \
  KERNEL_INLINE Lane scale(const formula &how, Lane x, double factor) {                            \
    return factor == 1 ? x : scale_##Lane(is_signed(how.from), x, factor);                         \
  }                                                                                                \
  KERNEL_INLINE Lane divide(const formula &how, Lane x) {                                          \
    return how.divisor == 1 ? x : divide_##Lane(is_signed(how.from), x, how.divisor);              \
  }
LANE_FORMULAS(float)
LANE_FORMULAS(double)
LANE_FORMULAS(integer)

/* The pairwise tree as a binary counter: level k holds 2^k sources combined. The loops are unrolled
 * so that the levels stay in registers. */
template <class Lane>
KERNEL_INLINE Lane reduce_element(const formula &how, const stack &sources, size_t index) {
  Lane levels[TREE_LEVELS] = {};
#pragma unroll 1
  for (int source = 0; source < sources.count; source++) {
    Lane carry =
        scale(how, load_element<Lane>(sources.first + source * sources.stride, how.from, index),
              how.prescale);
    bool is_carrying = true;
#pragma unroll
    for (int level = 0; level < TREE_LEVELS; level++) {
      bool is_full = (source >> level & 1) != 0;
      if (is_carrying && is_full) carry = combine(how, levels[level], carry);
      if (is_carrying && !is_full) levels[level] = carry;
      is_carrying = is_carrying && is_full;
    }
  }
  Lane result = 0;
#pragma unroll
  for (int level = 0; level < TREE_LEVELS; level++) {
    bool is_lowest = (sources.count & ((1 << level) - 1)) == 0;
    if (sources.count >> level & 1)
      result = is_lowest ? levels[level] : combine(how, levels[level], result);
  }
  return result;
}

KERNEL_INLINE size_t first_index() { return (size_t)blockIdx.x * blockDim.x + threadIdx.x; }
KERNEL_INLINE size_t all_threads() { return (size_t)gridDim.x * blockDim.x; }

template <class Lane>
static __global__ void __launch_bounds__(GROUP_THREADS, 4)
    reduce_kernel(const __grid_constant__ cuda_reduce_job job) {
  for (size_t i = first_index(); i < job.sources.length; i += all_threads()) {
    Lane x = divide(job.how, reduce_element<Lane>(job.how, job.sources, i));
    store_element(job.to, job.how.to, i, scale(job.how, x, job.how.postscale));
  }
}

/* Each segment has its own share of the groups, so one launch packs many small tensors. */
struct share {
  segment elements;
  size_t first, threads;
};

KERNEL_INLINE share own_share(const cuda_convert_job &job) {
  int index = 0;
  for (int step = MAX_SEGMENTS / 2; step > 0; step /= 2)
    if (index + step < job.count && job.first_group[index + step] <= blockIdx.x) index += step;
  unsigned groups = job.first_group[index + 1] - job.first_group[index];
  return {job.segments[index],
          (size_t)(blockIdx.x - job.first_group[index]) * GROUP_THREADS + threadIdx.x,
          (size_t)groups * GROUP_THREADS};
}

template <class Lane>
static __global__ void __launch_bounds__(GROUP_THREADS, 4)
    convert_kernel(const __grid_constant__ cuda_convert_job job) {
  const share own = own_share(job);
  for (size_t i = own.first; i < own.elements.length; i += own.threads) {
    Lane x = own.elements.from ? load_element<Lane>(own.elements.from, job.how.from, i) : 0;
    x = scale(job.how, divide(job.how, scale(job.how, x, job.how.prescale)), job.how.postscale);
    store_element(own.elements.to, job.how.to, i, x);
  }
}

/* Threads that find something all write the same. */
static __global__ void __launch_bounds__(GROUP_THREADS, 4)
    non_finite_kernel(const __grid_constant__ cuda_reduce_job job) {
  bool is_finite = true;
  for (size_t i = first_index(); i < job.sources.length; i += all_threads())
    is_finite = is_finite && load_element<float>(job.sources.first, job.how.from, i) * 0 == 0;
  if (!is_finite) store_as<unsigned>(job.to, 0, 1);
}

/* Returns how many bytes that leaves done. */
template <class Word> KERNEL_INLINE size_t copy_words(const share &own, size_t done) {
  const char *from = own.elements.from ? (const char *)own.elements.from + done : nullptr;
  char *to = (char *)own.elements.to + done;
  if (((uintptr_t)from | (uintptr_t)to) % sizeof(Word) != 0) return done;
  size_t words = (own.elements.length - done) / sizeof(Word);
  for (size_t i = own.first; i < words; i += own.threads)
    __stcs((Word *)to + i, from ? load_as<Word>(from, i) : Word{});
  return done + words * sizeof(Word);
}

/* Lengths are in bytes. */
static __global__ void __launch_bounds__(GROUP_THREADS, 4)
    copy_kernel(const __grid_constant__ cuda_convert_job job) {
  const share own = own_share(job);
  copy_words<unsigned char>(own, copy_words<unsigned>(own, copy_words<uint4>(own, 0)));
}

#endif
