/* Instantiates every CUDA kernel, and chooses one for each launch. */
#include "kernels/cuda/kernels.h"

#include "kernels/cuda/block_kernel.cuh"
#include "kernels/cuda/normalize_kernels.cuh"
#include "kernels/cuda/reduce_kernels.cuh"
#include "kernels/cuda/tensor_kernels.cuh"

#include <initializer_list>

typedef void kernel_function(cuda_args args);
typedef void reduce_function(cuda_reduce_args args);
typedef void convert_function(cuda_convert_args args);

/* The types that kernels are built for, in the order of halay_dtype. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a template's name cannot have them */
#define FOR_TRAINED_TYPES(kernel) kernel<HALAY_F32>, kernel<HALAY_F16>, kernel<HALAY_BF16>

template <kernel_op op, int max_sources> static kernel_function *for_type(int source_type) {
  switch (source_type) {
  case HALAY_F32: return block_kernel<op, HALAY_F32, max_sources>;
  case HALAY_F16: return block_kernel<op, HALAY_F16, max_sources>;
  case HALAY_BF16: return block_kernel<op, HALAY_BF16, max_sources>;
  default: return block_kernel<op, ANY_TYPE, MAX_GPU_OPERANDS>;
  }
}

/* Chooses for an operation that usually has one source. */
template <kernel_op op> static kernel_function *for_one_source(int source_type, int source_count) {
  return for_type<op, 1>(source_count <= 1 ? source_type : ANY_TYPE);
}

/* Chooses for an operation that sums the ranks' gradients. Fewer sources allow longer batches. */
template <kernel_op op> static kernel_function *for_any_sources(int source_type, int source_count) {
  if (source_count <= 1) return for_type<op, 1>(source_type);
  if (source_count == 2) return block_kernel<op, ANY_TYPE, 2>;
  return for_type<op, MAX_GPU_OPERANDS>(source_type);
}

/* `type` is the type of all the sources, or ANY_TYPE. */
static kernel_function *kernel_for(kernel_op op, int type, int count) {
  static kernel_function *const checksums[] = {FOR_TRAINED_TYPES(checksum_kernel)};
  switch (op) {
#define OPTIMIZER_CASE(name, op, traits)                                                           \
  case op: return for_one_source<op>(type, count);
    FOR_EACH_OPTIMIZER(OPTIMIZER_CASE)
  case KERNEL_SUM: return for_any_sources<KERNEL_SUM>(type, count);
  case KERNEL_SUM_NORM: return for_one_source<KERNEL_SUM_NORM>(type, count);
  case KERNEL_PACK: return for_any_sources<KERNEL_PACK>(type, count);
  case KERNEL_PACK_AND_ZERO:
    return count <= 2 ? block_kernel<KERNEL_PACK_AND_ZERO, ANY_TYPE, 2>
                      : block_kernel<KERNEL_PACK_AND_ZERO, ANY_TYPE, MAX_GPU_OPERANDS>;
  case KERNEL_ZERO: return block_kernel<KERNEL_ZERO, HALAY_F32, 1>;
  case KERNEL_PACK_WEIGHTS: return for_one_source<KERNEL_PACK_WEIGHTS>(type, count);
  case KERNEL_UNPACK_WEIGHTS: return for_one_source<KERNEL_UNPACK_WEIGHTS>(type, count);
  case KERNEL_CHECKSUM:
  case KERNEL_CHECKSUM_GRADIENTS: return type == ANY_TYPE ? nullptr : checksums[type];
  case KERNEL_REFRESH_MASTERS: return refresh_masters_kernel;
  case KERNEL_APPLY_DIRECTION: return block_kernel<KERNEL_APPLY_DIRECTION, HALAY_F32, 1>;
  case KERNEL_CLIP: return clip_kernel;
  case KERNEL_TRUST_RATIOS: return trust_ratios_kernel;
  }
  return nullptr;
}

/* Returns the one type in which the kernel reads its sources or the weights, or else ANY_TYPE. */
static int type_read_by(const cuda_args &args) {
  const kernel_args &common = args.common;
  if (common.op == KERNEL_CHECKSUM || common.op == KERNEL_CHECKSUM_GRADIENTS)
    return common.tensor_type;
  if (common.wants_statistics || (common.op == KERNEL_SUM_NORM && !common.discards_sum))
    return ANY_TYPE;
  if (common.source_count == 0) return HALAY_F32;
  auto type_of = [&](int i) { return args.sources[i] ? common.source_type : common.tensor_type; };
  for (int i = 1; i < common.source_count; i++)
    if (type_of(i) != type_of(0)) return ANY_TYPE;
  return type_of(0);
}

template <halay_dtype from> static reduce_function *reduce_floats(int count) {
  if (count <= 2) return reduce_kernel<from, 2>;
  if (count <= MAX_GPU_OPERANDS) return reduce_kernel<from, MAX_GPU_OPERANDS>;
  return reduce_kernel<from, ANY_COUNT>;
}

static reduce_function *reduce_kernel_for(halay_dtype from, int count) {
  switch (from) {
  case HALAY_F32: return reduce_floats<HALAY_F32>(count);
  case HALAY_F16: return reduce_floats<HALAY_F16>(count);
  case HALAY_BF16: return reduce_floats<HALAY_BF16>(count);
  case HALAY_F64: return reduce_kernel<HALAY_F64, ANY_COUNT>;
  default: return reduce_kernel<HALAY_I64, ANY_COUNT>;
  }
}

static convert_function *convert_kernel_for(halay_dtype from) {
  static convert_function *const floating[] = {FOR_TRAINED_TYPES(convert_kernel),
                                               convert_kernel<HALAY_F64>};
  return from <= HALAY_F64 ? floating[from] : convert_kernel<HALAY_I64>;
}

static reduce_function *const non_finite_kernels[] = {FOR_TRAINED_TYPES(non_finite_kernel)};

template <class Args> static void preload(void (*kernel)(Args), cudaError_t &code) {
  cudaFuncAttributes unused;
  if (kernel && code == cudaSuccess) code = cudaFuncGetAttributes(&unused, kernel);
}

template <class Args>
static cudaError_t launch(void (*kernel)(Args), Args *args, unsigned grid_size,
                          cudaStream_t stream) {
  void *arguments[] = {args};
  return cudaLaunchKernel(kernel, dim3(grid_size), dim3(THREAD_BLOCK_SIZE), arguments, 0, stream);
}

cudaError_t cuda_preload_kernels(void) {
  cudaError_t code = cudaSuccess;
  for (int count : {1, 2, +MAX_GPU_OPERANDS, MAX_GPU_OPERANDS + 1}) {
    for (int op = 0; op <= KERNEL_TRUST_RATIOS; op++)
      for (int type = ANY_TYPE; type <= HALAY_BF16; type++)
        preload(kernel_for((kernel_op)op, type, count), code);
    for (int type = 0; type <= HALAY_BOOL; type++)
      preload(reduce_kernel_for((halay_dtype)type, count), code);
  }
  for (int type = 0; type <= HALAY_BOOL; type++)
    preload(convert_kernel_for((halay_dtype)type), code);
  for (auto *kernel : non_finite_kernels) preload(kernel, code);
  preload(copy_kernel, code);
  preload(sum_squares_kernel, code);
  preload(normalize_kernel, code);
  return code;
}

cudaError_t cuda_launch_kernel(cuda_args *args, unsigned grid_size, cudaStream_t stream) {
  auto *kernel = kernel_for(args->common.op, type_read_by(*args), args->common.source_count);
  return launch(kernel, args, grid_size, stream);
}

cudaError_t cuda_launch_reduce(cuda_reduce_args *args, unsigned grid_size, cudaStream_t stream) {
  return launch(reduce_kernel_for(args->spec.from, args->sources.count), args, grid_size, stream);
}

cudaError_t cuda_launch_non_finite(cuda_reduce_args *args, unsigned grid_size,
                                   cudaStream_t stream) {
  return launch(non_finite_kernels[args->spec.from], args, grid_size, stream);
}

cudaError_t cuda_launch_normalize(cuda_normalize_args *args, unsigned grid_size,
                                  cudaStream_t stream) {
  cudaError_t code = launch(sum_squares_kernel, args, grid_size, stream);
  return code == cudaSuccess ? launch(normalize_kernel, args, grid_size, stream) : code;
}

cudaError_t cuda_launch_convert(cuda_convert_args *args, cudaStream_t stream) {
  auto *kernel = is_plain_copy(&args->spec) ? copy_kernel : convert_kernel_for(args->spec.from);
  return launch(kernel, args, args->first_thread_block[args->count], stream);
}
