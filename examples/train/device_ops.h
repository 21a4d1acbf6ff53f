/* The operations that the network needs from a device. All pointers are to that device's memory. */
#pragma once

#include "examples/train/loss.h"

#include <halay/halay.h>

/* A dense matrix, stored by rows. If `is_transposed`, it is stored by columns instead. */
typedef struct matrix {
  const float *values;
  int rows, columns;
  bool is_transposed;
} matrix;

static inline matrix transposed(matrix m) {
  return (matrix){m.values, m.columns, m.rows, !m.is_transposed};
}
static inline int leading_dimension(matrix m) { return m.is_transposed ? m.rows : m.columns; }

typedef struct device_ops {
  void *(*allocate)(size_t bytes); /* returns zeroed memory */
  void (*release)(void *memory);
  /* Computes c = a * b + beta * c, where beta is 0 or 1. */
  void (*gemm)(matrix a, matrix b, float beta, float *c);
  void (*repeat_row)(float *rows, const float *row, int count, int width);
  void (*sum_rows)(float *sum, const float *rows, int count, int width);
  /* Zeroes each value whose activation is 0 or less. That is both a ReLU and its backward pass. */
  void (*relu_mask)(float *values, const float *activations, size_t length);
  void (*cross_entropy)(loss_args batch);
} device_ops;
