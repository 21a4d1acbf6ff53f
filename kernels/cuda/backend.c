/* Sizes each job's grid, and launches it. */
#include "kernels/backend.h"

#include "core/util.h"
#include "kernels/cuda/launch.h"

#include <stdlib.h>

/* Many more groups than run at once, so that the hardware evens out the load. */
enum { GROUPS_PER_MULTIPROCESSOR = 128 };

typedef struct cuda_backend {
  backend base;
  const gpu_device *gpu;
} cuda_backend;

static size_t useful_groups(const kernel_job *job) {
  if (job->op == KERNEL_CLIP || job->op == KERNEL_LAMB_RATES)
    return max_size(job->tables->tensor_count, 1);
  return divide_up(job->end_block - job->first_block, GROUP_WARPS);
}

static halay_status cuda_launch(backend *self, const kernel_job *job, stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  if (job->source_count > MAX_GPU_OPERANDS || job->destination_count > MAX_GPU_OPERANDS)
    return FAIL(HALAY_ERROR_ARGUMENT, "a GPU kernel takes at most %d sources and destinations",
                MAX_GPU_OPERANDS);
  size_t groups =
      min_size(useful_groups(job), (size_t)gpu->multiprocessors * GROUPS_PER_MULTIPROCESSOR);
  if (groups == 0) return HALAY_OK;
  cuda_job packed = {.common = *job, .tables = *job->tables};
  for (int i = 0; i < job->source_count; i++) packed.sources[i] = job->sources[i];
  for (int i = 0; i < job->destination_count; i++) packed.destinations[i] = job->destinations[i];

  int previous = 0;
  TRY(gpu->enter(gpu, &previous));
  cudaError_t code = cuda_launch_kernel(&packed, (unsigned)groups, (cudaStream_t)stream);
  gpu->leave(gpu, previous);
  return gpu->check(gpu, "a kernel launch", code);
}

static void cuda_destroy(backend *self) { free(self); }

halay_status cuda_backend_create(const gpu_device *gpu, backend **result) {
  int previous = 0;
  TRY(gpu->enter(gpu, &previous));
  cudaError_t code = cuda_preload_kernels();
  gpu->leave(gpu, previous);
  if (code != cudaSuccess) {
    cudaGetLastError();
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "GPU %d (%s) cannot load the kernels: %s; build with its architecture in "
                "CMAKE_CUDA_ARCHITECTURES",
                gpu->index, gpu->model, cudaGetErrorString(code));
  }
  cuda_backend *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the CUDA back end");
  *made = (cuda_backend){{"cuda", &gpu->base, cuda_launch, cuda_destroy}, gpu};
  *result = &made->base;
  return HALAY_OK;
}
