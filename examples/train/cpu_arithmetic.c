#include "cli/outcome.h"
#include "examples/train/arithmetic.h"

#include <cblas.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *allocate_bytes(size_t bytes) { return allocate(bytes, 1); }

static void multiply(product what) {
  cblas_sgemm(CblasRowMajor, what.left.is_transposed ? CblasTrans : CblasNoTrans,
              what.right.is_transposed ? CblasTrans : CblasNoTrans, what.rows, what.columns,
              what.depth, 1, what.left.values, what.left.width, what.right.values, what.right.width,
              what.adds ? 1 : 0, what.result, what.columns);
}

static void repeat_row(float *rows, const float *row, int count, int width) {
  for (int i = 0; i < count; i++, rows += width) memcpy(rows, row, (size_t)width * sizeof *row);
}

static void sum_rows(float *sum, const float *rows, int count, int width) {
  memset(sum, 0, (size_t)width * sizeof *sum);
  for (int i = 0; i < count; i++, rows += width)
    for (int unit = 0; unit < width; unit++) sum[unit] += rows[unit];
}

static void gate(float *values, const float *gates, size_t length) {
  for (size_t i = 0; i < length; i++) {
    float value = values[i];
    values[i] = gates[i] <= 0 ? 0 : value;
  }
}

static void judge(judging batch) {
  for (size_t sample = 0; sample < (size_t)batch.count; sample++) judge_sample(batch, sample);
}

const arithmetic *cpu_arithmetic(int threads) {
  static const arithmetic table = {allocate_bytes, free, multiply, repeat_row,
                                   sum_rows,       gate, judge};
  /* CBLAS has no such call, so use OpenBLAS's if that is the BLAS that was loaded. */
  void (*set_threads)(int) = NULL;
  *(void **)&set_threads = dlsym(RTLD_DEFAULT, "openblas_set_num_threads");
  if (set_threads) set_threads(threads);
  return &table;
}
