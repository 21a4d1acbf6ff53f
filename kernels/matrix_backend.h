/* A matrix back end orthogonalizes whole matrices on one device, with a BLAS that it loads at run
 * time. cpu/matrix_backend.c and cuda/matrix_backend.c implement it. Matrices are dense and
 * row-major. */
#pragma once

#include "kernels/backend.h"

/* cuBLAS chooses its kernels by the alignment of the operands, which therefore changes bits. */
enum { MATRIX_ALIGNMENT_BYTES = 256 };

/* docs/numerics.md has the formula. */
typedef struct newton_schulz_settings {
  float a, b, c;
  int steps;
  double eps;   /* the least norm to divide by */
  double scale; /* of the result */
  int bits;     /* 32 for float32, 16 for bfloat16 if has_bfloat16, or 0 for the faster one */
} newton_schulz_settings;

/* A matrix to replace with its orthogonalization. */
typedef struct whole_matrix {
  float *values;
  int rows, columns;
  newton_schulz_settings settings;
} whole_matrix;

/* to = alpha * left * right + beta * addend, where `to` is `rows` by `columns`, and each of its
 * elements is a sum of `depth` terms. If `left` and `right` are one matrix, `to` is symmetric. */
typedef struct matrix_product {
  halay_dtype type; /* of all four matrices: float32 or bfloat16 */
  int rows, columns, depth;
  const void *left, *right;
  bool transposes_left, transposes_right;
  float alpha, beta;
  const void *addend; /* NULL if beta is 0 */
  void *to;
  float *wide_scratch; /* with bfloat16, room for `to` in float32 */
} matrix_product;

static inline int left_stride(const matrix_product *p) {
  return p->transposes_left ? p->rows : p->depth;
}
static inline int right_stride(const matrix_product *p) {
  return p->transposes_right ? p->depth : p->columns;
}

typedef struct matrix_backend matrix_backend;

/* A GPU queues all of this work on the stream. The CPU does it before returning. */
struct matrix_backend {
  size_t threads; /* how many matrices can be orthogonalized at once */
  bool has_bfloat16, is_bfloat16_faster;

  /* Thread t takes matrix t and then only later ones, so scratch[t] need fit only those. */
  halay_status (*orthogonalize)(matrix_backend *self, const whole_matrix *matrices, size_t count,
                                void *const *scratch, stream_handle stream);
  halay_status (*convert)(matrix_backend *self, const reduce_spec *spec, segment values,
                          stream_handle stream);
  void (*destroy)(matrix_backend *self);

  /* The rest serve newton_schulz.c, within `orthogonalize`. `normalize` divides float32 values by
   * their L2 norm, or by `eps` if that is larger, and stores them as `type`. */
  halay_status (*normalize)(matrix_backend *self, segment values, halay_dtype type, double eps,
                            stream_handle stream);
  halay_status (*multiply)(matrix_backend *self, const matrix_product *product,
                           stream_handle stream);
};

halay_status cpu_matrix_backend_create(int threads, matrix_backend **result);
halay_status cuda_matrix_backend_create(const gpu_device *gpu, backend *kernels,
                                        matrix_backend **result);
