/* Every kernel that is built, and which one a job gets. */
#include "kernels/cuda/block_kernel.cuh"
#include "kernels/cuda/tensor_kernels.cuh"

typedef void kernel_function(cuda_job job);

template <kernel_op op> static kernel_function *specialized(int variant) {
  switch (variant) {
  case HALAY_F32: return block_kernel<op, HALAY_F32>;
  case HALAY_F16: return block_kernel<op, HALAY_F16>;
  case HALAY_BF16: return block_kernel<op, HALAY_BF16>;
  default: return block_kernel<op, GENERAL>;
  }
}

static kernel_function *kernel_for(kernel_op op, int variant) {
  switch (op) {
  case KERNEL_SUM: return specialized<KERNEL_SUM>(variant);
  case KERNEL_SUM_NORM: return specialized<KERNEL_SUM_NORM>(variant);
  case KERNEL_PACK: return specialized<KERNEL_PACK>(variant);
  case KERNEL_STASH: return block_kernel<KERNEL_STASH, GENERAL>;
  case KERNEL_ZERO: return block_kernel<KERNEL_ZERO, GENERAL>;
  case KERNEL_PACK_WEIGHTS: return specialized<KERNEL_PACK_WEIGHTS>(variant);
  case KERNEL_UNPACK_WEIGHTS: return specialized<KERNEL_UNPACK_WEIGHTS>(variant);
  case KERNEL_ADAMW: return specialized<KERNEL_ADAMW>(variant);
  case KERNEL_SGD: return specialized<KERNEL_SGD>(variant);
  case KERNEL_LAMB_MOMENTS: return specialized<KERNEL_LAMB_MOMENTS>(variant);
  case KERNEL_LAMB_APPLY: return specialized<KERNEL_LAMB_APPLY>(variant);
  case KERNEL_CLIP: return clip_kernel;
  case KERNEL_LAMB_RATES: return lamb_rates_kernel;
  }
  return nullptr;
}

cudaError_t cuda_preload_kernels(void) {
  for (int op = 0; op <= KERNEL_LAMB_RATES; op++)
    for (int variant = GENERAL; variant <= HALAY_BF16; variant++) {
      cudaFuncAttributes unused;
      cudaError_t code = cudaFuncGetAttributes(&unused, kernel_for((kernel_op)op, variant));
      if (code != cudaSuccess) return code;
    }
  return cudaSuccess;
}

cudaError_t cuda_launch_kernel(cuda_job *job, unsigned groups, cudaStream_t stream) {
  const kernel_job &common = job->common;
  bool is_general =
      common.source_count > 1 || (job->sources[0] && common.source_type != common.tensor_type);
  void *arguments[] = {job};
  return cudaLaunchKernel(
      kernel_for(common.op, is_general ? (int)GENERAL : (int)common.tensor_type), dim3(groups),
      dim3(GROUP_THREADS), arguments, 0, stream);
}
