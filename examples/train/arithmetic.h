/* What the network needs of a device. Matrices are dense, by rows, and in that device's memory. */
#ifndef HALAY_TRAIN_ARITHMETIC_H
#define HALAY_TRAIN_ARITHMETIC_H

#include "examples/train/judge.h"

#include <halay/halay.h>

typedef struct factor {
  const float *values;
  int width; /* as stored */
  bool is_transposed;
} factor;

typedef struct product {
  factor left, right;
  float *result;
  int rows, columns, depth;
  bool adds; /* to what the result holds */
} product;

typedef struct arithmetic {
  void *(*allocate)(size_t bytes); /* zeroed */
  void (*release)(void *memory);
  void (*multiply)(product what);
  void (*repeat_row)(float *rows, const float *row, int count, int width);
  void (*sum_rows)(float *sum, const float *rows, int count, int width);
  /* Zeroes each value whose gate is not above 0: a ReLU, or its gradient. */
  void (*gate)(float *values, const float *gates, size_t length);
  void (*judge)(judging batch);
} arithmetic;

/* BLAS would otherwise take every core of the host on each rank. */
const arithmetic *cpu_arithmetic(int threads);
/* On the current GPU's default stream, which is also the optimizer's. */
const arithmetic *gpu_arithmetic(void);

#endif
