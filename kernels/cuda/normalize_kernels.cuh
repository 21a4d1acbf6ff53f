/* Two kernels with one grid, which divide an aligned array by its L2 norm. */
#pragma once

#include "kernels/cuda/tensor_kernels.cuh"

/* Calls use(first, where, values) for this thread's vectors, in every gridDim.x-th block. */
template <class Use> KERNEL_INLINE void for_own_vectors(const segment &array, Use use) {
  for (size_t first = (size_t)blockIdx.x * BLOCK_LENGTH; first < array.length;
       first += (size_t)gridDim.x * BLOCK_LENGTH) {
    const operand from = operand_at(array.from, HALAY_F32, first);
    const size_t left = array.length - first;
    for_each_vec4<VECTORS_PER_THREAD, THREAD_BLOCK_SIZE>(
        (int)threadIdx.x, left < BLOCK_LENGTH ? (int)left : (int)BLOCK_LENGTH, true,
        [&](extent where) { return load(from, where); },
        [&](extent where, const raw_vec4 &raw) { use(first, where, widen(raw, HALAY_F32)); });
  }
}

static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    sum_squares_kernel(const __grid_constant__ cuda_normalize_args args) {
  double sum = 0;
  for_own_vectors(args.values, [&](size_t, extent, const vec4 &values) {
#pragma unroll
    for (float x : values.at) sum += (double)x * (double)x;
  });
  sum = fold_thread_block({0, sum}).direction;
  if (threadIdx.x == 0) write_table(args.partial_squares[blockIdx.x], sum);
}

/* Every thread block adds up the partial sums for itself, which saves a third launch. */
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    normalize_kernel(const __grid_constant__ cuda_normalize_args args) {
  double sum = 0;
  for (unsigned i = threadIdx.x; i < gridDim.x; i += THREAD_BLOCK_SIZE)
    sum += read_table(args.partial_squares[i]);
  sum = fold_thread_block({0, sum}).direction;
  __shared__ float factor;
  if (threadIdx.x == 0) factor = normalizing_factor(sum, args.eps);
  __syncthreads();
  for_own_vectors(args.values, [&](size_t first, extent where, vec4 values) {
#pragma unroll
    for (float &x : values.at) x *= factor;
    store(operand_at(args.values.to, args.type, first), where, values);
  });
}
