/* Every kernel that is built, and which one a job gets. */
#include "kernels/cuda/block_kernel.cuh"
#include "kernels/cuda/element_kernels.cuh"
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
  case KERNEL_CHECKSUM: return checksum_kernel;
  case KERNEL_FOLLOW_WEIGHTS: return follow_weights_kernel;
  case KERNEL_ADAMW: return specialized<KERNEL_ADAMW>(variant);
  case KERNEL_SGD: return specialized<KERNEL_SGD>(variant);
  case KERNEL_LAMB_MOMENTS: return specialized<KERNEL_LAMB_MOMENTS>(variant);
  case KERNEL_LAMB_APPLY: return specialized<KERNEL_LAMB_APPLY>(variant);
  case KERNEL_CLIP: return clip_kernel;
  case KERNEL_LAMB_RATES: return lamb_rates_kernel;
  }
  return nullptr;
}

static void (*const reduce_kernels[])(cuda_reduce_job) = {
    reduce_kernel<float>, reduce_kernel<double>, reduce_kernel<integer>};
static void (*const convert_kernels[])(cuda_convert_job) = {
    convert_kernel<float>, convert_kernel<double>, convert_kernel<integer>, copy_kernel};

template <class Job> static void preload(void (*kernel)(Job), cudaError_t &code) {
  cudaFuncAttributes unused;
  if (code == cudaSuccess) code = cudaFuncGetAttributes(&unused, kernel);
}

template <class Job>
static cudaError_t launch(void (*kernel)(Job), Job *job, unsigned groups, cudaStream_t stream) {
  void *arguments[] = {job};
  return cudaLaunchKernel(kernel, dim3(groups), dim3(GROUP_THREADS), arguments, 0, stream);
}

cudaError_t cuda_preload_kernels(void) {
  cudaError_t code = cudaSuccess;
  for (int op = 0; op <= KERNEL_LAMB_RATES; op++)
    for (int variant = GENERAL; variant <= HALAY_BF16; variant++)
      preload(kernel_for((kernel_op)op, variant), code);
  for (auto *kernel : reduce_kernels) preload(kernel, code);
  for (auto *kernel : convert_kernels) preload(kernel, code);
  preload(non_finite_kernel, code);
  return code;
}

cudaError_t cuda_launch_kernel(cuda_job *job, unsigned groups, cudaStream_t stream) {
  const kernel_job &common = job->common;
  bool is_general = common.source_count > 1 || common.measures ||
                    (job->sources[0] && common.source_type != common.tensor_type);
  return launch(kernel_for(common.op, is_general ? (int)GENERAL : (int)common.tensor_type), job,
                groups, stream);
}

cudaError_t cuda_launch_reduce(cuda_reduce_job *job, unsigned groups, cudaStream_t stream) {
  return launch(reduce_kernels[lane_of(&job->how)], job, groups, stream);
}

cudaError_t cuda_launch_non_finite(cuda_reduce_job *job, unsigned groups, cudaStream_t stream) {
  return launch(non_finite_kernel, job, groups, stream);
}

cudaError_t cuda_launch_convert(cuda_convert_job *job, cudaStream_t stream) {
  auto *kernel = is_plain_copy(&job->how) ? copy_kernel : convert_kernels[lane_of(&job->how)];
  return launch(kernel, job, job->first_group[job->count], stream);
}
