/* One float32 tensor with every array that a kernel can touch. This needs no test library, so it
 * also builds for processors that are only emulated. */
#pragma once

#include "kernels/backend.h"

#include <stdalign.h>

enum { MAX_BLOCKS = 3, MAX_SOURCES = 9, MAX_DESTINATIONS = 3 };
/* Each array has guard elements, which no kernel may change. */
enum { ARRAY_LENGTH = MAX_BLOCKS * BLOCK_LENGTH + 2 * TENSOR_ALIGNMENT };
enum { ARRAY_W, ARRAY_GRAD, ARRAY_M, ARRAY_V, ARRAY_MASTER, ARRAY_SCRATCH, ARRAY_SOURCES };
enum {
  ARRAY_DESTINATIONS = ARRAY_SOURCES + MAX_SOURCES,
  ARRAY_COUNT = ARRAY_DESTINATIONS + MAX_DESTINATIONS
};

typedef struct one_tensor {
  alignas(64) float arrays[ARRAY_COUNT][ARRAY_LENGTH];
  float *w, *grad; /* point into their arrays, deliberately unaligned */
  const void *sources[MAX_SOURCES];
  void *destinations[MAX_DESTINATIONS];
  kernel_block blocks[MAX_BLOCKS];
  kernel_norms norms[MAX_BLOCKS];
  kernel_tensor tensor;
  kernel_coefficients coefficients;
  kernel_update update;
  kernel_scalars scalars;
  kernel_tables tables;
  kernel_args args;
} one_tensor;

/* Fills the arrays with noise. Source 0 is the tensor's own gradient. */
void one_tensor_reset(one_tensor *self, size_t length, int sources, uint64_t seed);
void one_tensor_run(one_tensor *self, backend *kernels, kernel_op op);

/* Chooses every coefficient and flag at random. */
kernel_coefficients random_coefficients(uint64_t *seed);
