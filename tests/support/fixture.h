/* Seeded tensors with all that a kernel job can touch, in one block of memory that can be laid out
 * in float32, or in any types. */
#ifndef HALAY_TESTS_SCENE_H
#define HALAY_TESTS_SCENE_H

#include "kernels/backend.h"

enum { SCENE_TENSORS = 150, SCENE_BLOCKS = 400, SCENE_DESTINATIONS = 2, SCENE_RULES = 3 };
enum { WEIGHTS, GRADS, M, V, MASTER, SCRATCH, SOURCES, DESTINATIONS = SOURCES + MAX_GPU_OPERANDS };
enum { SCENE_ROWS = DESTINATIONS + SCENE_DESTINATIONS };

/* The rows follow it. */
typedef struct __attribute__((aligned(256))) scene_tables {
  kernel_block blocks[SCENE_BLOCKS];
  kernel_tensor tensors[SCENE_TENSORS];
  kernel_rule rules[SCENE_RULES];
  kernel_update updates[SCENE_TENSORS];
  kernel_norms norms[SCENE_BLOCKS];
  kernel_sums sums[SCENE_TENSORS];
  kernel_scalars scalars;
  kernel_statistics statistics[SCENE_BLOCKS];
} scene_tables;

typedef struct scene {
  uint64_t seed;
  kernel_job job; /* with the typed layout's types */
  size_t lengths[SCENE_TENSORS];
  size_t tensor_count, row_length, bytes;
  bool has_master, has_scratch;
  kernel_tables tables;
  const void *sources[MAX_GPU_OPERANDS];
  void *destinations[SCENE_DESTINATIONS];
} scene;

void scene_choose(scene *self, uint64_t seed);

/* Fills `image` for use at `address`, and returns the job. */
kernel_job scene_lay_out(scene *self, scene_tables *image, char *address, bool is_typed);

/* Element `index` of a row, as that row's type would hold it. */
float scene_value(const scene *self, const scene_tables *image, bool is_typed, int row,
                  size_t index);

/* In scene_check.c. Runs the job and those that follow from it; and exits at any difference. */
void scene_run(backend *kernels, kernel_job job);
void scene_compare(const scene *one, const scene_tables *plain, const scene_tables *typed);

#endif
