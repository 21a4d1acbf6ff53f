/* Sizes each kernel's grid, and launches it on the back end's GPU. */
#include "kernels/backend.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cuda/kernels.h"
#include "kernels/ops.h"

#include <stdlib.h>

/* A grid has many more thread blocks than run at once, so that the hardware balances the load. */
enum { THREAD_BLOCKS_PER_SM = 128 };

typedef struct cuda_backend {
  backend base;
  const gpu_device *gpu;
} cuda_backend;

static size_t useful_grid_size(const kernel_args *args) {
  if (is_norm_phase(args->op)) return max_size(args->tables->tensor_count, 1);
  return divide_up(args->end_block - args->first_block, THREAD_BLOCK_WARPS);
}

static unsigned limit_grid_size(const gpu_device *gpu, size_t grid_size) {
  return (unsigned)min_size(grid_size, (size_t)gpu->multiprocessors * THREAD_BLOCKS_PER_SM);
}

#define LAUNCH_ON(gpu, call)                                                                       \
  do {                                                                                             \
    int previous = 0;                                                                              \
    TRY((gpu)->enter(gpu, &previous));                                                             \
    cudaError_t code = (call);                                                                     \
    (gpu)->leave(gpu, previous);                                                                   \
    TRY((gpu)->check(gpu, "a kernel launch", code));                                               \
  } while (0)

static halay_status cuda_launch(backend *self, const kernel_args *args, stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  if (args->source_count > MAX_GPU_OPERANDS || args->destination_count > MAX_GPU_OPERANDS)
    return FAIL(HALAY_ERROR_ARGUMENT, "a GPU kernel takes at most %d sources and destinations",
                MAX_GPU_OPERANDS);
  unsigned grid_size = limit_grid_size(gpu, useful_grid_size(args));
  if (grid_size == 0) return HALAY_OK;
  cuda_args packed = {.common = *args, .tables = *args->tables};
  for (int i = 0; i < args->source_count; i++) packed.sources[i] = args->sources[i];
  for (int i = 0; i < args->destination_count; i++) packed.destinations[i] = args->destinations[i];
  LAUNCH_ON(gpu, cuda_launch_kernel(&packed, grid_size, (cudaStream_t)stream));
  return HALAY_OK;
}

static halay_status cuda_reduce(backend *self, const reduce_spec *spec, strided_sources sources,
                                void *to, stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  unsigned grid_size = limit_grid_size(gpu, divide_up(sources.length, THREAD_BLOCK_ELEMENTS));
  cuda_reduce_args args = {*spec, sources, to};
  if (grid_size > 0) LAUNCH_ON(gpu, cuda_launch_reduce(&args, grid_size, (cudaStream_t)stream));
  return HALAY_OK;
}

static halay_status cuda_flag_non_finite(backend *self, halay_dtype type, segment values,
                                         stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  unsigned grid_size = limit_grid_size(gpu, divide_up(values.length, THREAD_BLOCK_ELEMENTS));
  cuda_reduce_args args = {plain_copy(type), {values.from, 0, values.length, 1}, values.to};
  if (grid_size > 0) LAUNCH_ON(gpu, cuda_launch_non_finite(&args, grid_size, (cudaStream_t)stream));
  return HALAY_OK;
}

static halay_status cuda_convert(backend *self, const reduce_spec *spec, const segment *segments,
                                 size_t count, stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  bool is_plain = is_plain_copy(spec);
  cuda_convert_args args = {.spec = *spec};
  for (size_t i = 0; i < count; i++) {
    segment one = segments[i];
    if (one.length > 0 && !(is_plain && one.from == one.to)) {
      if (is_plain) one.length *= dtype_bytes(spec->to);
      size_t grid_size =
          divide_up(one.length, is_plain ? THREAD_BLOCK_BYTES : THREAD_BLOCK_ELEMENTS);
      args.first_thread_block[args.count + 1] =
          args.first_thread_block[args.count] + limit_grid_size(gpu, grid_size);
      args.segments[args.count++] = one;
    }
    if (args.count == 0 || (args.count < MAX_SEGMENTS && i + 1 < count)) continue;
    LAUNCH_ON(gpu, cuda_launch_convert(&args, (cudaStream_t)stream));
    args.count = 0;
  }
  return HALAY_OK;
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
  *made = (cuda_backend){{"cuda", &gpu->base, cuda_launch, cuda_destroy, cuda_convert, cuda_reduce,
                          cuda_flag_non_finite},
                         gpu};
  *result = &made->base;
  return HALAY_OK;
}
