/* The CBLAS functions that Halay calls, declared here so that a build needs no BLAS. */
#pragma once

#include "core/status.h"

enum { CBLAS_ROW_MAJOR = 101, CBLAS_NO_TRANS = 111, CBLAS_TRANS = 112, CBLAS_LOWER = 122 };

/* `a` and `b` are float32 or bfloat16, as the function's name says. */
typedef void cblas_gemm(int layout, int trans_a, int trans_b, int m, int n, int k, float alpha,
                        const void *a, int lda, const void *b, int ldb, float beta, float *c,
                        int ldc);

typedef struct cblas_library {
  cblas_gemm *sgemm;
  void (*ssyrk)(int layout, int triangle, int trans, int n, int k, float alpha, const void *a,
                int lda, float beta, float *c, int ldc);
  /* OpenBLAS's number of threads, for the whole process. NULL in another BLAS. */
  int (*get_threads)(void);
  void (*set_threads)(int count);

  /* These are MKL's, and NULL unless the process has loaded it. The second sets the number of
   * threads for the calling thread's products, and returns the earlier number. */
  cblas_gemm *bfloat16_gemm;
  int (*set_bfloat16_threads)(int count);
} cblas_library;

halay_status cblas_library_load(cblas_library *result);
