#include "cli/outcome.h"
#include "examples/train/arithmetic.h"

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

static cublasOperation_t operation(factor one) {
  return one.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* cuBLAS goes by columns, so it is asked for the transposed product. */
static void multiply(product what) {
  const float one = 1;
  const float kept = what.adds ? 1 : 0;
  size_t bytes = (size_t)what.rows * (size_t)what.columns * sizeof(float);
  if (what.depth == 0 && !what.adds) CHECK_CUDA(cudaMemsetAsync(what.result, 0, bytes, NULL));
  if (what.depth == 0 || bytes == 0) return;
  check_cublas("cublasSgemm",
               sgemm(cublas, operation(what.right), operation(what.left), what.columns, what.rows,
                     what.depth, &one, what.right.values, what.right.width, what.left.values,
                     what.left.width, &kept, what.result, what.columns));
}

const arithmetic *gpu_arithmetic(void) {
  static const arithmetic table = {allocate_on_gpu, free_on_gpu, multiply, gpu_repeat_row,
                                   gpu_sum_rows,    gpu_gate,    gpu_judge};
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

const arithmetic *gpu_arithmetic(void) {
  check(halay_fail(HALAY_ERROR_UNSUPPORTED,
                   "this halay-train was built without cuBLAS; use --device cpu"));
  return NULL;
}

#endif
