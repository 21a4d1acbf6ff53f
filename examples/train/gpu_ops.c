#include "cli/outcome.h"
#include "examples/train/device_ops.h"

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

static cublasOperation_t operation(gemm_operand one) {
  return one.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* cuBLAS goes by columns, so it is asked for the transposed product. */
static void gemm(gemm_args args) {
  const float alpha = 1;
  const float beta = args.accumulates ? 1 : 0;
  size_t bytes = (size_t)args.rows * (size_t)args.columns * sizeof(float);
  if (args.depth == 0 && !args.accumulates)
    CHECK_CUDA(cudaMemsetAsync(args.result, 0, bytes, NULL));
  if (args.depth == 0 || bytes == 0) return;
  check_cublas("cublasSgemm",
               sgemm(cublas, operation(args.right), operation(args.left), args.columns, args.rows,
                     args.depth, &alpha, args.right.values, args.right.width, args.left.values,
                     args.left.width, &beta, args.result, args.columns));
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
