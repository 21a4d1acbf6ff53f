/* Sizes each job's grid, and launches it. */
#include "kernels/backend.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cuda/launch.h"
#include "kernels/ops.h"

#include <stdlib.h>

/* Many more groups than run at once, so that the hardware evens out the load. */
enum { GROUPS_PER_MULTIPROCESSOR = 128 };

typedef struct cuda_backend {
  backend base;
  const gpu_device *gpu;
} cuda_backend;

static size_t useful_groups(const kernel_args *args) {
  if (is_global_step(args->op)) return max_size(args->tables->tensor_count, 1);
  return divide_up(args->end_block - args->first_block,
                   args->op == KERNEL_PROBE_WEIGHTS ? GROUP_THREADS : GROUP_WARPS);
}

static unsigned at_most_a_full_grid(const gpu_device *gpu, size_t groups) {
  return (unsigned)min_size(groups, (size_t)gpu->multiprocessors * GROUPS_PER_MULTIPROCESSOR);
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
  unsigned groups = at_most_a_full_grid(gpu, useful_groups(args));
  if (groups == 0) return HALAY_OK;
  cuda_args packed = {.common = *args, .tables = *args->tables};
  for (int i = 0; i < args->source_count; i++) packed.sources[i] = args->sources[i];
  for (int i = 0; i < args->destination_count; i++) packed.destinations[i] = args->destinations[i];
  LAUNCH_ON(gpu, cuda_launch_kernel(&packed, groups, (cudaStream_t)stream));
  return HALAY_OK;
}

static halay_status cuda_reduce(backend *self, const formula *how, stack sources, void *to,
                                stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  unsigned groups = at_most_a_full_grid(gpu, divide_up(sources.length, ELEMENTS_PER_GROUP));
  cuda_reduce_args args = {*how, sources, to};
  if (groups > 0) LAUNCH_ON(gpu, cuda_launch_reduce(&args, groups, (cudaStream_t)stream));
  return HALAY_OK;
}

static halay_status cuda_flag_non_finite(backend *self, halay_dtype type, segment values,
                                         stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  unsigned groups = at_most_a_full_grid(gpu, divide_up(values.length, ELEMENTS_PER_GROUP));
  cuda_reduce_args args = {plain_copy(type), {values.from, 0, values.length, 1}, values.to};
  if (groups > 0) LAUNCH_ON(gpu, cuda_launch_non_finite(&args, groups, (cudaStream_t)stream));
  return HALAY_OK;
}

static halay_status cuda_convert(backend *self, const formula *how, const segment *segments,
                                 size_t count, stream_handle stream) {
  const gpu_device *gpu = ((cuda_backend *)self)->gpu;
  bool is_plain = is_plain_copy(how);
  cuda_convert_args args = {.how = *how};
  for (size_t i = 0; i < count; i++) {
    segment one = segments[i];
    if (one.length > 0 && !(is_plain && one.from == one.to)) {
      if (is_plain) one.length *= dtype_bytes(how->to);
      size_t groups = divide_up(one.length, is_plain ? BYTES_PER_GROUP : ELEMENTS_PER_GROUP);
      args.first_group[args.count + 1] =
          args.first_group[args.count] + at_most_a_full_grid(gpu, groups);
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
