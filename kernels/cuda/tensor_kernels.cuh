/* Sums over whole tensors, and what is decided from them. A group has a thread for each lane. */
#ifndef HALAY_KERNELS_CUDA_TENSOR_KERNELS_CUH
#define HALAY_KERNELS_CUDA_TENSOR_KERNELS_CUH

#include "kernels/real_scalar.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/quads.cuh"
#include "kernels/formulas.h"

/* Thread 0 has the result. */
KERNEL_INLINE kernel_sums fold_group(kernel_sums mine) {
  __shared__ kernel_sums lanes[GROUP_THREADS];
  for (unsigned gap = GROUP_THREADS / 2; gap > 0; gap /= 2) {
    if (threadIdx.x >= gap && threadIdx.x < 2 * gap) lanes[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x < gap)
      add_sums(&mine, lanes[threadIdx.x + gap].weights, lanes[threadIdx.x + gap].direction);
  }
  return mine;
}

KERNEL_INLINE kernel_sums sum_tensor(const kernel_tables &tables, size_t index) {
  const kernel_block *blocks = tables.blocks + tables.tensors[index].first_block;
  unsigned count = tables.tensors[index].block_count;
  kernel_sums lane = {0, 0};
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < count; i += GROUP_THREADS) {
    kernel_norms norms = tables.norms[blocks[i].norm_slot];
    add_sums(&lane, (double)norms.weights, (double)norms.direction);
  }
  return fold_group(lane);
}

static __global__ void __launch_bounds__(GROUP_THREADS)
    lamb_rates_kernel(const __grid_constant__ cuda_job job) {
  const kernel_tables &tables = job.tables;
  for (size_t tensor = blockIdx.x; tensor < tables.tensor_count; tensor += gridDim.x) {
    kernel_update &update = tables.updates[tensor];
    if (update.rule == NO_RULE || !tables.tensors[tensor].is_held) continue;
    kernel_sums sums = sum_tensor(tables, tensor);
    if (threadIdx.x == 0)
      update.lamb_rate = lamb_rate(&tables.rules[update.rule], sums.weights, sums.direction);
  }
}

KERNEL_INLINE float weight_at(const cuda_job &job, const kernel_block &block, unsigned i) {
  const kernel_tensor &tensor = job.tables.tensors[block.tensor];
  return load(operand_at(tensor.weights, job.common.tensor_type, block.flat - tensor.flat),
              {(int)i, 1, false})
      .at[0];
}

/* In these two a group takes a block, whatever its tensor's rule. */
static __global__ void __launch_bounds__(GROUP_THREADS)
    follow_weights_kernel(const __grid_constant__ cuda_job job) {
  halay_dtype type = job.common.tensor_type;
  for (size_t index = job.common.first_block + blockIdx.x; index < job.common.end_block;
       index += gridDim.x) {
    const kernel_block block = job.tables.blocks[index];
    float *master = job.tables.tensors[block.tensor].master;
    for (unsigned i = threadIdx.x; master && i < block.length; i += GROUP_THREADS) {
      float rounded = __ldcs(master + block.state + i);
      if (type != HALAY_F32) rounded = widen(narrow(rounded, type), type);
      float weight = weight_at(job, block, i);
      if (rounded != weight) __stcs(master + block.state + i, weight);
    }
  }
}

static __global__ void __launch_bounds__(GROUP_THREADS)
    checksum_kernel(const __grid_constant__ cuda_job job) {
  uint32_t sum = 0;
  for (size_t index = job.common.first_block + blockIdx.x; index < job.common.end_block;
       index += gridDim.x) {
    const kernel_block block = job.tables.blocks[index];
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < block.length; i += GROUP_THREADS)
      sum += checksum_term(__float_as_uint(weight_at(job, block, i)), (uint32_t)block.flat + i);
  }
  /* 128 such terms add up exactly in a double. */
  kernel_sums total = fold_group({(double)sum, 0});
  if (threadIdx.x == 0) atomicAdd(&job.tables.scalars->checksum, (uint32_t)(uint64_t)total.weights);
}

/* Whichever group finishes last adds up all tensors, in their own order. So one launch does it, and
 * timing changes no bit. */
static __global__ void __launch_bounds__(GROUP_THREADS)
    clip_kernel(const __grid_constant__ cuda_job job) {
  const kernel_tables &tables = job.tables;
  for (size_t tensor = blockIdx.x; tensor < tables.tensor_count; tensor += gridDim.x) {
    kernel_sums sums = {0, 0};
    if (tables.updates[tensor].rule != NO_RULE) sums = sum_tensor(tables, tensor);
    if (threadIdx.x == 0) tables.sums[tensor] = sums;
  }
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(&tables.scalars->finished_groups, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  kernel_sums lane = {0, 0};
  for (size_t tensor = threadIdx.x; tensor < tables.tensor_count; tensor += GROUP_THREADS) {
    /* From L2, since other groups wrote it. */
    double2 sums = __ldcg((const double2 *)&tables.sums[tensor]);
    add_sums(&lane, sums.x, sums.y);
  }
  kernel_sums total = fold_group(lane);
  if (threadIdx.x == 0)
    clip(tables.scalars, total, job.common.max_grad_norm, job.common.skips_non_finite);
}

#endif
