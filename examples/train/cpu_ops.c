#include "cli/outcome.h"
#include "examples/train/device_ops.h"

#include <cblas.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *allocate_bytes(size_t bytes) { return allocate(bytes, 1); }

static void gemm(gemm_args args) {
  cblas_sgemm(CblasRowMajor, args.left.is_transposed ? CblasTrans : CblasNoTrans,
              args.right.is_transposed ? CblasTrans : CblasNoTrans, args.rows, args.columns,
              args.depth, 1, args.left.values, args.left.width, args.right.values, args.right.width,
              args.accumulates ? 1 : 0, args.result, args.columns);
}

static void repeat_row(float *rows, const float *row, int count, int width) {
  for (int i = 0; i < count; i++, rows += width) memcpy(rows, row, (size_t)width * sizeof *row);
}

static void sum_rows(float *sum, const float *rows, int count, int width) {
  memset(sum, 0, (size_t)width * sizeof *sum);
  for (int i = 0; i < count; i++, rows += width)
    for (int unit = 0; unit < width; unit++) sum[unit] += rows[unit];
}

static void relu_mask(float *values, const float *activations, size_t length) {
  for (size_t i = 0; i < length; i++) {
    float value = values[i];
    values[i] = activations[i] <= 0 ? 0 : value;
  }
}

static void cross_entropy(loss_args batch) {
  for (size_t sample = 0; sample < (size_t)batch.count; sample++)
    sample_cross_entropy(batch, sample);
}

const device_ops *cpu_ops(int threads) {
  static const device_ops table = {allocate_bytes, free,      gemm,         repeat_row,
                                   sum_rows,       relu_mask, cross_entropy};
  /* CBLAS has no such call, so use OpenBLAS's if that is the BLAS that was loaded. */
  void (*set_threads)(int) = NULL;
  *(void **)&set_threads = dlsym(RTLD_DEFAULT, "openblas_set_num_threads");
  if (set_threads) set_threads(threads);
  return &table;
}
