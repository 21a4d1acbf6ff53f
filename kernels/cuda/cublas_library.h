/* The cuBLAS functions that Halay calls. They are alike in versions 12 and 13, and are declared
 * here so that a build needs no cuBLAS. */
#pragma once

#include "core/device/device.h"

enum { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1, CUBLAS_COMPUTE_32F = 68, CUBLAS_GEMM_DEFAULT = -1 };

/* Each returns a cublasStatus_t, which is 0 on success. */
typedef struct cublas_library {
  int (*create)(void **handle);
  int (*destroy)(void *handle);
  int (*set_stream)(void *handle, stream_handle stream);
  int (*gemm)(void *handle, int trans_a, int trans_b, int m, int n, int k, const float *alpha,
              const void *a, int a_type, int lda, const void *b, int b_type, int ldb,
              const float *beta, void *c, int c_type, int ldc, int compute_type, int algorithm);
  const char *(*status_name)(int status);
} cublas_library;

halay_status cublas_library_load(cublas_library *result);
