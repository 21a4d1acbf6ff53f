/* The kernels in which a thread block works together: on the norms of whole tensors, with one
 * thread for each accumulator, and on the checksum and the master weights. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/tables.cuh"
#include "kernels/cuda/vec4.cuh"
#include "kernels/math/checks.h"

/* Thread 0 has the result. */
KERNEL_INLINE kernel_sums fold_thread_block(kernel_sums mine) {
  __shared__ kernel_sums accumulators[THREAD_BLOCK_SIZE];
  for (unsigned gap = THREAD_BLOCK_SIZE / 2; gap > 0; gap /= 2) {
    if (threadIdx.x >= gap && threadIdx.x < 2 * gap) accumulators[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x < gap)
      add_sums(&mine, accumulators[threadIdx.x + gap].weights,
               accumulators[threadIdx.x + gap].direction);
  }
  return mine;
}

KERNEL_INLINE kernel_sums sum_tensor(const kernel_tables &tables, size_t index) {
  const kernel_block *blocks = tables.blocks + read_table(tables.tensors[index].first_block);
  unsigned count = read_table(tables.tensors[index].block_count);
  kernel_sums accumulator = {0, 0};
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < count; i += THREAD_BLOCK_SIZE) {
    kernel_norms norms = read_table(tables.norms[read_table(blocks[i].norm_index)]);
    add_sums(&accumulator, (double)norms.weights, (double)norms.direction);
  }
  return fold_thread_block(accumulator);
}

static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE)
    trust_ratios_kernel(const __grid_constant__ cuda_args args) {
  const kernel_tables &tables = args.tables;
  for (size_t tensor = blockIdx.x; tensor < tables.tensor_count; tensor += gridDim.x) {
    uint32_t index = read_table(tables.updates[tensor].coefficients_index);
    if (index == NOT_UPDATED || !read_table(tables.tensors[tensor].is_held)) continue;
    kernel_sums sums = sum_tensor(tables, tensor);
    if (threadIdx.x != 0) continue;
    const kernel_coefficients coefficients = read_table(tables.coefficients[index]);
    write_table(tables.updates[tensor].adapted_lr,
                adapt_lr(&coefficients, sums.weights, sums.direction));
  }
}

/* To refresh or checksum a block, a thread block loads it in one batch. NOT_UPDATED is ignored. */
enum { VECTORS_PER_THREAD = BLOCK_LENGTH / (THREAD_BLOCK_SIZE * VEC_WIDTH) };

struct weight_and_master {
  raw_vec4 weight, master;
};

static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    refresh_masters_kernel(const __grid_constant__ cuda_args args) {
  const halay_dtype type = args.common.tensor_type;
  if (type == HALAY_F32) return;
  for (size_t index = args.common.first_block + blockIdx.x; index < args.common.end_block;
       index += gridDim.x) {
    const kernel_block block = read_table(args.tables.blocks[index]);
    const kernel_tensor tensor = read_table(args.tables.tensors[block.tensor]);
    const operand weights = operand_at(tensor.weights, type, block.flat - tensor.flat);
    const operand masters = operand_at(tensor.master, HALAY_F32, block.state);
    for_each_vec4<VECTORS_PER_THREAD, THREAD_BLOCK_SIZE>(
        (int)threadIdx.x, (int)block.length, is_aligned(weights),
        [&](extent where) {
          return weight_and_master{load_16_bit(weights, where), load(masters, where)};
        },
        [&](extent where, const weight_and_master &raw) {
          vec4 master = widen(raw.master, HALAY_F32);
          if (refresh(master, raw.weight, type)) store(masters, where, master);
        });
  }
}

template <halay_dtype type>
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE, 4)
    checksum_kernel(const __grid_constant__ cuda_args args) {
  uint32_t sum = 0;
  for (size_t index = args.common.first_block + blockIdx.x; index < args.common.end_block;
       index += gridDim.x) {
    const kernel_block block = read_table(args.tables.blocks[index]);
    const kernel_tensor tensor = read_table(args.tables.tensors[block.tensor]);
    const void *array = nullptr;
    const size_t offset = checksum_input(args.common.op, &args.tables, &tensor, &block, &array);
    const operand input = operand_at(array, type, offset);
    for_each_vec4<VECTORS_PER_THREAD, THREAD_BLOCK_SIZE>(
        (int)threadIdx.x, (int)block.length, is_aligned(input),
        [&](extent where) { return load(input, where); },
        [&](extent where, const raw_vec4 &raw) {
          const vec4 x = widen(raw, type);
#pragma unroll
          for (int k = 0; k < VEC_WIDTH; k++)
            if (k < where.count)
              sum +=
                  checksum_term(__float_as_uint(x.at[k]), (uint32_t)(block.flat + where.first + k));
        });
  }
  /* The 128 threads' 32-bit sums add up exactly in a double. */
  kernel_sums total = fold_thread_block({(double)sum, 0});
  if (threadIdx.x == 0)
    atomicAdd(&args.tables.scalars->checksum, (uint32_t)(uint64_t)total.weights);
}

/* The thread block that finishes last adds up all tensors' sums, in the tensors' order. So one
 * launch is enough, and timing changes no bit. */
static __global__ void __launch_bounds__(THREAD_BLOCK_SIZE)
    clip_kernel(const __grid_constant__ cuda_args args) {
  const kernel_tables &tables = args.tables;
  for (size_t tensor = blockIdx.x; tensor < tables.tensor_count; tensor += gridDim.x) {
    kernel_sums sums = {0, 0};
    if (read_table(tables.updates[tensor].coefficients_index) != NOT_UPDATED)
      sums = sum_tensor(tables, tensor);
    if (threadIdx.x != 0) continue;
    write_table(tables.sums[tensor], sums);
    if (!args.common.limits.may_skip && !isfinite(sums.direction))
      record_non_finite(tables, tables.scalars->non_finite.in_gradient, (uint32_t)tensor);
  }
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(&tables.scalars->finished_thread_blocks, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  kernel_sums accumulator = {0, 0};
  for (size_t tensor = threadIdx.x; tensor < tables.tensor_count; tensor += THREAD_BLOCK_SIZE) {
    /* This bypasses L1, because other thread blocks wrote the sums. */
    double2 sums = __ldcg((const double2 *)&tables.sums[tensor]);
    add_sums(&accumulator, sums.x, sums.y);
  }
  kernel_sums total = fold_thread_block(accumulator);
  if (threadIdx.x != 0) return;
  kernel_scalars decided = {};
  decided.grad_scale = read_table(tables.scalars->grad_scale);
  decided.non_finite.in_gradient = __ldcg(&tables.scalars->non_finite.in_gradient);
  decided.non_finite.skipped_steps = read_table(tables.scalars->non_finite.skipped_steps);
  clip(&decided, total, args.common.limits);
  write_table(tables.scalars->non_finite.skipped_steps, decided.non_finite.skipped_steps);
  write_table(tables.scalars->grad_scale, decided.grad_scale);
  write_table(tables.scalars->grad_norm, decided.grad_norm);
  write_table(tables.scalars->skips, decided.skips);
}
