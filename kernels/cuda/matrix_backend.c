/* A GPU takes one matrix after another, with the same cuBLAS products as PyTorch's Muon. */
#include "kernels/matrix_backend.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cuda/cublas_library.h"
#include "kernels/cuda/kernels.h"
#include "kernels/newton_schulz.h"

#include <library_types.h>
#include <stdlib.h>

/* The grid decides the order of a norm's sum, so it does not depend on the GPU. */
enum { MAX_NORM_THREAD_BLOCKS = 512 };
/* Tensor cores take bfloat16 from this compute capability on. */
enum { FIRST_WITH_BFLOAT16 = 8 };

typedef struct cuda_matrix_backend {
  matrix_backend base;
  const gpu_device *gpu;
  backend *kernels;
  cublas_library cublas;
  void *handle;
  void *partial_squares; /* a double for each thread block */
} cuda_matrix_backend;

static halay_status check(const cuda_matrix_backend *self, const char *call, int status) {
  if (status == 0) return HALAY_OK;
  halay_fail(HALAY_ERROR_DEVICE, "%s failed on GPU %d: %s", call, self->gpu->index,
             self->cublas.status_name(status));
  if (self->gpu->on_fault) self->gpu->on_fault(self->gpu->listener);
  return HALAY_ERROR_DEVICE;
}

static halay_status convert(matrix_backend *base, const reduce_spec *spec, segment values,
                            stream_handle stream) {
  backend *kernels = ((cuda_matrix_backend *)base)->kernels;
  return kernels->convert(kernels, spec, &values, 1, stream);
}

static halay_status normalize(matrix_backend *base, segment values, halay_dtype type, double eps,
                              stream_handle stream) {
  const cuda_matrix_backend *self = (cuda_matrix_backend *)base;
  size_t grid_size = min_size(divide_up(values.length, BLOCK_LENGTH), MAX_NORM_THREAD_BLOCKS);
  cuda_normalize_args args = {values, type, eps, self->partial_squares};
  return self->gpu->check(self->gpu, "a kernel launch",
                          cuda_launch_normalize(&args, (unsigned)grid_size, (cudaStream_t)stream));
}

static int transposition(bool transposes) { return transposes ? CUBLAS_OP_T : CUBLAS_OP_N; }

/* cuBLAS is column-major, so it is asked for the transpose, with the operands swapped. */
static halay_status multiply(matrix_backend *base, const matrix_product *p, stream_handle stream) {
  const cuda_matrix_backend *self = (cuda_matrix_backend *)base;
  size_t bytes = (size_t)p->rows * (size_t)p->columns * dtype_bytes(p->type);
  if (p->addend) TRY(self->gpu->copy(self->gpu, p->to, p->addend, bytes, stream));
  int type = p->type == HALAY_F32 ? CUDA_R_32F : CUDA_R_16BF;
  return check(self, "cublasGemmEx",
               self->cublas.gemm(self->handle, transposition(p->transposes_right),
                                 transposition(p->transposes_left), p->columns, p->rows, p->depth,
                                 &p->alpha, p->right, type, right_stride(p), p->left, type,
                                 left_stride(p), &p->beta, p->to, type, p->columns,
                                 CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

static halay_status orthogonalize(matrix_backend *base, const whole_matrix *matrices, size_t count,
                                  void *const *scratch, stream_handle stream) {
  const cuda_matrix_backend *self = (cuda_matrix_backend *)base;
  int previous = 0;
  TRY(self->gpu->enter(self->gpu, &previous));
  halay_status status =
      check(self, "cublasSetStream", self->cublas.set_stream(self->handle, stream));
  for (size_t i = 0; i < count && status == HALAY_OK; i++)
    status = newton_schulz_run(base, &matrices[i], scratch[0], stream);
  self->gpu->leave(self->gpu, previous);
  return status;
}

static void destroy(matrix_backend *base) {
  cuda_matrix_backend *self = (cuda_matrix_backend *)base;
  int previous = 0;
  if (self->handle && self->gpu->enter(self->gpu, &previous) == HALAY_OK) {
    self->cublas.destroy(self->handle);
    self->gpu->leave(self->gpu, previous);
  }
  self->gpu->base.release(&self->gpu->base, self->partial_squares, 0);
  free(self);
}

static halay_status start(cuda_matrix_backend *self) {
  const gpu_device *gpu = self->gpu;
  TRY(cublas_library_load(&self->cublas));
  TRY(gpu->base.allocate(&gpu->base, MAX_NORM_THREAD_BLOCKS * sizeof(double), "a matrix's norm",
                         &self->partial_squares));
  int previous = 0;
  TRY(gpu->enter(gpu, &previous));
  int status = self->cublas.create(&self->handle);
  gpu->leave(gpu, previous);
  if (status == 0) return HALAY_OK;
  self->handle = NULL;
  return FAIL(HALAY_ERROR_RESOURCE, "cuBLAS cannot start on GPU %d: %s", gpu->index,
              self->cublas.status_name(status));
}

halay_status cuda_matrix_backend_create(const gpu_device *gpu, backend *kernels,
                                        matrix_backend **result) {
  cuda_matrix_backend *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the matrix back end");
  bool has_bfloat16 = gpu->compute_capability_major >= FIRST_WITH_BFLOAT16;
  *made = (cuda_matrix_backend){.base = {.threads = 1,
                                         .has_bfloat16 = has_bfloat16,
                                         .is_bfloat16_faster = has_bfloat16,
                                         .orthogonalize = orthogonalize,
                                         .convert = convert,
                                         .destroy = destroy,
                                         .normalize = normalize,
                                         .multiply = multiply},
                                .gpu = gpu,
                                .kernels = kernels};
  halay_status status = start(made);
  if (status == HALAY_OK)
    *result = &made->base;
  else
    destroy(&made->base);
  return status;
}
