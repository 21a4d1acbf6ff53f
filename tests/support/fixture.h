/* Seeded tensors with all that a kernel job can touch, in one block of memory that can be laid out
 * in float32, or in any types. */
#ifndef HALAY_TESTS_FIXTURE_H
#define HALAY_TESTS_FIXTURE_H

#include "kernels/backend.h"

enum { FIXTURE_TENSORS = 150, FIXTURE_BLOCKS = 400, FIXTURE_DESTINATIONS = 2, FIXTURE_RULES = 3 };
enum { WEIGHTS, GRADS, M, V, MASTER, SCRATCH, SOURCES, DESTINATIONS = SOURCES + MAX_GPU_OPERANDS };
enum { FIXTURE_ROWS = DESTINATIONS + FIXTURE_DESTINATIONS };

/* The rows follow it. */
typedef struct __attribute__((aligned(256))) fixture_tables {
  kernel_block blocks[FIXTURE_BLOCKS];
  kernel_tensor tensors[FIXTURE_TENSORS];
  kernel_coefficients coefficients[FIXTURE_RULES];
  kernel_update updates[FIXTURE_TENSORS];
  kernel_norms norms[FIXTURE_BLOCKS];
  kernel_sums sums[FIXTURE_TENSORS];
  kernel_scalars scalars;
  kernel_statistics statistics[FIXTURE_BLOCKS];
} fixture_tables;

typedef struct fixture {
  uint64_t seed;
  kernel_args args; /* with the typed layout's types */
  size_t lengths[FIXTURE_TENSORS];
  size_t tensor_count, row_length, bytes;
  bool has_master, has_scratch;
  kernel_tables tables;
  const void *sources[MAX_GPU_OPERANDS];
  void *destinations[FIXTURE_DESTINATIONS];
} fixture;

void fixture_choose(fixture *self, uint64_t seed);

/* Fills `image` for use at `address`, and returns the job. */
kernel_args fixture_lay_out(fixture *self, fixture_tables *image, char *address, bool is_typed);

/* Element `index` of a row, as that row's type would hold it. */
float fixture_value(const fixture *self, const fixture_tables *image, bool is_typed, int row,
                    size_t index);

/* In fixture_check.c. Runs the job and those that follow from it; and exits at any difference. */
void fixture_run(backend *kernels, kernel_args args);
void fixture_compare(const fixture *one, const fixture_tables *plain, const fixture_tables *typed);

#endif
