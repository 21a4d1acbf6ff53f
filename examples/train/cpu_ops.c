#include "examples/train/cpu_ops.h"

#include "cli/errors.h"

#include <cblas.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *allocate_bytes(size_t bytes) { return allocate(bytes, 1); }

static void gemm(matrix a, matrix b, float beta, float *c) {
  cblas_sgemm(CblasRowMajor, a.is_transposed ? CblasTrans : CblasNoTrans,
              b.is_transposed ? CblasTrans : CblasNoTrans, a.rows, b.columns, a.columns, 1,
              a.values, leading_dimension(a), b.values, leading_dimension(b), beta, c, b.columns);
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
  /* CBLAS has no call that sets the thread count, and the BLAS in use may not be OpenBLAS. */
  void (*set_threads)(int) = NULL;
  *(void **)&set_threads = dlsym(RTLD_DEFAULT, "openblas_set_num_threads");
  if (set_threads) set_threads(threads);
  return &table;
}
