/* A seeded random kernel launch, with all its memory in one image. The image has two layouts: the
 * plain one is all float32, and the typed one has the case's own types. They must give equal
 * results. */
#pragma once

#include "kernels/backend.h"

enum { CASE_TENSORS = 150, CASE_BLOCKS = 400, CASE_DESTINATIONS = 2, CASE_COEFFICIENTS = 3 };
enum { WEIGHTS, GRADS, M, V, MASTER, SCRATCH, SOURCES, DESTINATIONS = SOURCES + MAX_GPU_OPERANDS };
enum { CASE_ARRAYS = DESTINATIONS + CASE_DESTINATIONS };

/* The start of an image. The arrays follow it. */
typedef struct __attribute__((aligned(256))) case_tables {
  kernel_block blocks[CASE_BLOCKS];
  kernel_tensor tensors[CASE_TENSORS];
  kernel_coefficients coefficients[CASE_COEFFICIENTS];
  kernel_update updates[CASE_TENSORS];
  kernel_norms norms[CASE_BLOCKS];
  kernel_sums sums[CASE_TENSORS];
  kernel_scalars scalars;
  kernel_statistics statistics[CASE_BLOCKS];
} case_tables;

typedef struct kernel_case {
  uint64_t seed;
  kernel_args args; /* with the typed layout's types */
  size_t lengths[CASE_TENSORS];
  size_t tensor_count, array_length, bytes;
  bool has_master, has_scratch;
  kernel_tables tables;
  const void *sources[MAX_GPU_OPERANDS];
  void *destinations[CASE_DESTINATIONS];
} kernel_case;

void kernel_case_choose(kernel_case *self, uint64_t seed);

/* Fills `image` for use at `address`, and returns the launch's arguments. */
kernel_args kernel_case_lay_out(kernel_case *self, case_tables *image, char *address,
                                bool is_typed);

/* Launches the kernel, and those that would follow it in a step. */
void kernel_case_run(backend *kernels, kernel_args args);
/* Exits at the first difference. */
void kernel_case_compare(const kernel_case *one, const case_tables *plain,
                         const case_tables *typed);
