/* The two cuBLAS calls that halay-train uses. They run on the legacy default stream. */
#include "tests/doubles/internal.h"

#include <cblas.h>
#include <cublas_v2.h>
#include <dlfcn.h>

struct cublasContext {
  int gpu;
};

typedef struct product {
  bool transposes_a, transposes_b;
  int m, n, k, lda, ldb, ldc;
  float alpha, beta;
  const float *a, *b;
  float *c;
} product;

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  static struct cublasContext only;
  /* OpenBLAS's results depend on its thread count and cuBLAS's do not, so the count is fixed. */
  void (*set_threads)(int) = NULL;
  *(void **)&set_threads = dlsym(RTLD_DEFAULT, "openblas_set_num_threads");
  if (set_threads) set_threads(1);
  only.gpu = current_gpu();
  *handle = &only;
  return CUBLAS_STATUS_SUCCESS;
}

static bool multiply(void *argument) {
  const product *p = argument;
  open_gpu_memory();
  note_access(p->a, (size_t)p->m * (size_t)p->k * sizeof(float), false);
  note_access(p->b, (size_t)p->k * (size_t)p->n * sizeof(float), false);
  note_access(p->c, (size_t)p->m * (size_t)p->n * sizeof(float), true);
  cblas_sgemm(CblasColMajor, p->transposes_a ? CblasTrans : CblasNoTrans,
              p->transposes_b ? CblasTrans : CblasNoTrans, p->m, p->n, p->k, p->alpha, p->a, p->lda,
              p->b, p->ldb, p->beta, p->c, p->ldc);
  return true;
}

static void require_matrix(const float *start, int rows, int columns, int stride) {
  if (rows < 1 || columns < 1 || stride != rows)
    violation("cublasSgemm has a %d by %d matrix of stride %d; only dense ones are modelled", rows,
              columns, stride);
  require_gpu_memory("cublasSgemm", start, (size_t)columns * (size_t)rows * sizeof *start);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa,
                           cublasOperation_t transb, int m, int n, int k, const float *alpha,
                           const float *A, int lda, const float *B, int ldb, const float *beta,
                           float *C, int ldc) {
  HOLD_LOCK;
  product p = {
      transa != CUBLAS_OP_N, transb != CUBLAS_OP_N, m, n, k, lda, ldb, ldc, *alpha, *beta, A, B, C};
  require_matrix(A, p.transposes_a ? k : m, p.transposes_a ? m : k, lda);
  require_matrix(B, p.transposes_b ? n : k, p.transposes_b ? k : n, ldb);
  require_matrix(C, m, n, ldc);
  enqueue("cublasSgemm", NULL, handle->gpu, multiply, &p, sizeof p);
  return CUBLAS_STATUS_SUCCESS;
}
