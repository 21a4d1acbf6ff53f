#include "examples/train/gpu_kernels.h"

#include "cli/cuda_calls.h"

enum { THREADS = 128 };

struct matrix_job {
  float *to;
  const float *from;
  size_t length, width; /* of the larger matrix, and of its rows */
};

static __device__ size_t thread_index() { return (size_t)blockIdx.x * THREADS + threadIdx.x; }

static __global__ void repeat_row_kernel(matrix_job job) {
  size_t i = thread_index();
  if (i < job.length) job.to[i] = job.from[i % job.width];
}

static __global__ void sum_rows_kernel(matrix_job job) {
  size_t unit = thread_index();
  if (unit >= job.width) return;
  float sum = 0;
  for (size_t i = unit; i < job.length; i += job.width) sum += job.from[i];
  job.to[unit] = sum;
}

static __global__ void gate_kernel(matrix_job job) {
  size_t i = thread_index();
  if (i < job.length && job.from[i] <= 0) job.to[i] = 0;
}

static __global__ void judge_kernel(judging batch) {
  if (thread_index() < (size_t)batch.count) judge_sample(batch, thread_index());
}

template <class Job> static void launch(void (*kernel)(Job), size_t threads, Job job) {
  void *arguments[] = {&job};
  dim3 grid((unsigned)((threads + THREADS - 1) / THREADS));
  if (threads > 0) CHECK_CUDA(cudaLaunchKernel(kernel, grid, dim3(THREADS), arguments, 0, nullptr));
}

template <class Job> static void load(void (*kernel)(Job)) {
  cudaFuncAttributes unused;
  CHECK_CUDA(cudaFuncGetAttributes(&unused, kernel));
}

void gpu_load_kernels(void) {
  load(repeat_row_kernel);
  load(sum_rows_kernel);
  load(gate_kernel);
  load(judge_kernel);
}

void gpu_repeat_row(float *rows, const float *row, int count, int width) {
  size_t length = (size_t)count * (size_t)width;
  launch(repeat_row_kernel, length, {rows, row, length, (size_t)width});
}

void gpu_sum_rows(float *sum, const float *rows, int count, int width) {
  launch(sum_rows_kernel, (size_t)width, {sum, rows, (size_t)count * (size_t)width, (size_t)width});
}

void gpu_gate(float *values, const float *gates, size_t length) {
  launch(gate_kernel, length, {values, gates, length, 0});
}

void gpu_judge(judging batch) { launch(judge_kernel, (size_t)batch.count, batch); }
