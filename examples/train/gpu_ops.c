#include "examples/train/gpu_ops.h"

#include "cli/errors.h"

#ifdef HAS_CUBLAS

#include "cli/cuda_calls.h"
#include "examples/train/gpu_kernels.h"

#include <cublas_v2.h>
#include <stdio.h>

static cublasHandle_t cublas;
static __typeof__(cublasSgemm) *sgemm;

static void check_cublas(const char *call, cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    check(halay_fail(HALAY_ERROR_DEVICE, "%s failed with cuBLAS status %d", call, (int)status));
}

static cublasOperation_t operation(matrix m) { return m.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

/* cuBLAS stores matrices by columns, so a and b are swapped to get the transpose of c. */
static void gemm(matrix a, matrix b, float beta, float *c) {
  const float alpha = 1;
  size_t bytes = (size_t)a.rows * (size_t)b.columns * sizeof(float);
  if (a.columns == 0 && beta == 0) CHECK_CUDA(cudaMemsetAsync(c, 0, bytes, NULL));
  if (a.columns == 0 || bytes == 0) return;
  check_cublas("cublasSgemm", sgemm(cublas, operation(b), operation(a), b.columns, a.rows,
                                    a.columns, &alpha, b.values, leading_dimension(b), a.values,
                                    leading_dimension(a), &beta, c, b.columns));
}

const device_ops *gpu_ops(void) {
  static const device_ops table = {allocate_on_gpu,  free_on_gpu,  gemm,
                                   gpu_repeat_row,   gpu_sum_rows, gpu_relu_mask,
                                   gpu_cross_entropy};
  char library[32];
  snprintf(library, sizeof library, "libcublas.so.%d", CUBLAS_VER_MAJOR);
  __typeof__(cublasCreate) *create = NULL;
  load_function(library, "cublasCreate_v2", &create);
  load_function(library, "cublasSgemm_v2", &sgemm);
  check_cublas("cublasCreate", create(&cublas));
  gpu_load_kernels();
  return &table;
}

#else

const device_ops *gpu_ops(void) {
  check(halay_fail(HALAY_ERROR_UNSUPPORTED,
                   "this halay-train was built without cuBLAS; use --device cpu"));
  return NULL;
}

#endif
