/* One tensor with all the buffers that a kernel job can touch. It needs no test library, so that it
 * also builds for processors that are only emulated. */
#ifndef HALAY_TESTS_KERNEL_RIG_H
#define HALAY_TESTS_KERNEL_RIG_H

#include "kernels/backend.h"

#include <stdalign.h>

enum { RIG_BLOCKS = 3, RIG_SOURCES = 9, RIG_DESTINATIONS = 3 };
/* Room for spare elements, which no kernel may change, beside each buffer. */
enum { RIG_ROW = RIG_BLOCKS * BLOCK_LENGTH + 2 * TENSOR_ALIGNMENT };
enum { ROW_W, ROW_GRAD, ROW_M, ROW_V, ROW_MASTER, ROW_SCRATCH, ROW_SOURCES };
enum {
  ROW_DESTINATIONS = ROW_SOURCES + RIG_SOURCES,
  RIG_ROWS = ROW_DESTINATIONS + RIG_DESTINATIONS
};

typedef struct kernel_rig {
  alignas(64) float rows[RIG_ROWS][RIG_ROW];
  float *w, *grad; /* in their rows, but not aligned */
  const void *sources[RIG_SOURCES];
  void *destinations[RIG_DESTINATIONS];
  kernel_block blocks[RIG_BLOCKS];
  kernel_norms norms[RIG_BLOCKS];
  kernel_tensor tensor;
  kernel_coefficients rule;
  kernel_update update;
  kernel_scalars scalars;
  kernel_tables tables;
  kernel_args args;
} kernel_rig;

/* Fills the rows with noise. Source 0 is the tensor's own gradient. */
void rig_reset(kernel_rig *self, size_t length, int sources, uint64_t seed);
void rig_run(kernel_rig *self, backend *runner, kernel_op op);

/* Every option at random. */
kernel_coefficients random_rule(uint64_t *seed);

#endif
