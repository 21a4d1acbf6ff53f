#include "examples/train/gpu_kernels.h"

#include "cli/cuda_calls.h"

enum { THREADS = 128 };

struct matrix_args {
  float *to;
  const float *from;
  size_t length, width; /* of the larger matrix, and of its rows */
};

static __device__ size_t thread_index() { return (size_t)blockIdx.x * THREADS + threadIdx.x; }

static __global__ void repeat_row_kernel(matrix_args args) {
  size_t i = thread_index();
  if (i < args.length) args.to[i] = args.from[i % args.width];
}

static __global__ void sum_rows_kernel(matrix_args args) {
  size_t unit = thread_index();
  if (unit >= args.width) return;
  float sum = 0;
  for (size_t i = unit; i < args.length; i += args.width) sum += args.from[i];
  args.to[unit] = sum;
}

static __global__ void relu_mask_kernel(matrix_args args) {
  size_t i = thread_index();
  if (i < args.length && args.from[i] <= 0) args.to[i] = 0;
}

static __global__ void cross_entropy_kernel(loss_args batch) {
  if (thread_index() < (size_t)batch.count) sample_cross_entropy(batch, thread_index());
}

template <class Args> static void launch(void (*kernel)(Args), size_t threads, Args args) {
  void *arguments[] = {&args};
  dim3 grid((unsigned)((threads + THREADS - 1) / THREADS));
  if (threads > 0) CHECK_CUDA(cudaLaunchKernel(kernel, grid, dim3(THREADS), arguments, 0, nullptr));
}

template <class Args> static void load(void (*kernel)(Args)) {
  cudaFuncAttributes unused;
  CHECK_CUDA(cudaFuncGetAttributes(&unused, kernel));
}

void gpu_load_kernels(void) {
  load(repeat_row_kernel);
  load(sum_rows_kernel);
  load(relu_mask_kernel);
  load(cross_entropy_kernel);
}

void gpu_repeat_row(float *rows, const float *row, int count, int width) {
  size_t length = (size_t)count * (size_t)width;
  launch(repeat_row_kernel, length, {rows, row, length, (size_t)width});
}

void gpu_sum_rows(float *sum, const float *rows, int count, int width) {
  launch(sum_rows_kernel, (size_t)width, {sum, rows, (size_t)count * (size_t)width, (size_t)width});
}

void gpu_relu_mask(float *values, const float *activations, size_t length) {
  launch(relu_mask_kernel, length, {values, activations, length, 0});
}

void gpu_cross_entropy(loss_args batch) {
  launch(cross_entropy_kernel, (size_t)batch.count, batch);
}
