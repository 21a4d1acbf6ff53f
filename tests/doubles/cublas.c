/* The cuBLAS calls that the library and halay-train use. */
#include "tests/doubles/internal.h"

#include "kernels/cpu/float16.h"

#include <cblas.h>
#include <cublas_v2.h>
#include <dlfcn.h>
#include <stdlib.h>

struct cublasContext {
  int gpu;
  cudaStream_t stream;
};

typedef struct product {
  bool transposes_a, transposes_b, is_bfloat16;
  int m, n, k, lda, ldb, ldc;
  float alpha, beta;
  const void *a, *b;
  void *c;
} product;

/* halay-train keeps its handle to the end, so the handles are not on the heap. */
static struct cublasContext handles[256];
static size_t handle_count;

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  int gpu = current_gpu();
  HOLD_LOCK;
  /* OpenBLAS's results depend on its thread count and cuBLAS's do not, so the count is fixed. */
  void (*set_threads)(int) = NULL;
  *(void **)&set_threads = dlsym(RTLD_DEFAULT, "openblas_set_num_threads");
  if (set_threads) set_threads(1);
  if (counts_down(&faults.allocations_until_full)) return CUBLAS_STATUS_ALLOC_FAILED;
  *handle = &handles[handle_count++ % (sizeof handles / sizeof handles[0])];
  **handle = (struct cublasContext){gpu, NULL};
  counters.live_handles++;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  HOLD_LOCK;
  handle->gpu = -1;
  counters.live_handles--;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_ALLOC_FAILED ? "CUBLAS_STATUS_ALLOC_FAILED"
                                              : "CUBLAS_STATUS_EXECUTION_FAILED";
}

static size_t width_of(const product *p) { return p->is_bfloat16 ? 2 : 4; }

static float *read_matrix(const product *p, const void *matrix, int rows, int columns) {
  size_t length = (size_t)rows * (size_t)columns;
  note_access(matrix, length * width_of(p), matrix == p->c);
  if (!p->is_bfloat16) return (float *)matrix;
  float *wide = malloc(length * sizeof *wide);
  for (size_t i = 0; i < length; i++) wide[i] = from_bf16(((const uint16_t *)matrix)[i]);
  return wide;
}

static bool multiply(void *argument) {
  const product *p = argument;
  open_gpu_memory();
  float *a = read_matrix(p, p->a, p->m, p->k);
  float *b = read_matrix(p, p->b, p->k, p->n);
  float *c = read_matrix(p, p->c, p->m, p->n);
  cblas_sgemm(CblasColMajor, p->transposes_a ? CblasTrans : CblasNoTrans,
              p->transposes_b ? CblasTrans : CblasNoTrans, p->m, p->n, p->k, p->alpha, a, p->lda, b,
              p->ldb, p->beta, c, p->ldc);
  if (!p->is_bfloat16) return true;
  for (size_t i = 0; i < (size_t)p->m * (size_t)p->n; i++) ((uint16_t *)p->c)[i] = to_bf16(c[i]);
  free(a);
  free(b);
  free(c);
  return true;
}

static void require_matrix(const product *p, const void *start, int rows, int columns, int stride) {
  if (rows < 1 || columns < 1 || stride != rows)
    violation("cublasGemmEx has a %d by %d matrix of stride %d; only dense ones are modelled", rows,
              columns, stride);
  require_gpu_memory("cublasGemmEx", start, (size_t)columns * (size_t)rows * width_of(p));
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
  int gpu = current_gpu();
  HOLD_LOCK;
  if (begin_cuda_call() != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (handle->gpu != gpu) violation("cublasGemmEx has a handle that is not the current GPU's");
  if (Atype != Ctype || Btype != Ctype || (Ctype != CUDA_R_32F && Ctype != CUDA_R_16BF) ||
      computeType != CUBLAS_COMPUTE_32F || algo != CUBLAS_GEMM_DEFAULT)
    violation("cublasGemmEx has types or an algorithm that are not modelled");
  if (C == A || C == B) violation("cublasGemmEx writes to one of its operands");
  product p = {transa == CUBLAS_OP_T,
               transb == CUBLAS_OP_T,
               Ctype == CUDA_R_16BF,
               m,
               n,
               k,
               lda,
               ldb,
               ldc,
               *(const float *)alpha,
               *(const float *)beta,
               A,
               B,
               C};
  require_matrix(&p, A, p.transposes_a ? k : m, p.transposes_a ? m : k, lda);
  require_matrix(&p, B, p.transposes_b ? n : k, p.transposes_b ? k : n, ldb);
  require_matrix(&p, C, m, n, ldc);
  enqueue("cublasGemmEx", handle->stream, handle->gpu, multiply, &p, sizeof p);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa,
                           cublasOperation_t transb, int m, int n, int k, const float *alpha,
                           const float *A, int lda, const float *B, int ldb, const float *beta,
                           float *C, int ldc) {
  return cublasGemmEx(handle, transa, transb, m, n, k, alpha, A, CUDA_R_32F, lda, B, CUDA_R_32F,
                      ldb, beta, C, CUDA_R_32F, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}
