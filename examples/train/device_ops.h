/* What the network needs of a device. Matrices are dense, by rows, and in that device's memory. */
#ifndef HALAY_TRAIN_DEVICE_OPS_H
#define HALAY_TRAIN_DEVICE_OPS_H

#include "examples/train/loss.h"

#include <halay/halay.h>

typedef struct gemm_operand {
  const float *values;
  int width; /* as stored */
  bool is_transposed;
} gemm_operand;

typedef struct gemm_args {
  gemm_operand left, right;
  float *result;
  int rows, columns, depth;
  bool accumulates; /* to what the result holds */
} gemm_args;

typedef struct device_ops {
  void *(*allocate)(size_t bytes); /* zeroed */
  void (*release)(void *memory);
  void (*gemm)(gemm_args args);
  void (*repeat_row)(float *rows, const float *row, int count, int width);
  void (*sum_rows)(float *sum, const float *rows, int count, int width);
  /* Zeroes each value whose activation is not above 0: a ReLU, or its gradient. */
  void (*relu_mask)(float *values, const float *activations, size_t length);
  void (*cross_entropy)(loss_args batch);
} device_ops;

/* BLAS would otherwise take every core of the host on each rank. */
const device_ops *cpu_ops(int threads);
/* On the current GPU's default stream, which is also the optimizer's. */
const device_ops *gpu_ops(void);

#endif
