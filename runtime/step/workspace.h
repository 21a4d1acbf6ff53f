/* The plan and every table that a step writes, made at commit so that a step allocates nothing. */
#ifndef HALAY_RUNTIME_STEP_WORKSPACE_H
#define HALAY_RUNTIME_STEP_WORKSPACE_H

#include "collectives/transport/host/transport.h"
#include "runtime/sharding/plan.h"

/* How many tables with an entry for each rank the pipeline needs. */
enum { TABLES_PER_SLOT = 6, RANK_TABLES = TRANSFER_SLOTS * TABLES_PER_SLOT + 1 };

/* A bucket's way through one step. */
typedef struct bucket_progress {
  struct halay_optimizer *optimizer;
  size_t ready_blocks;
  bool has_gradient, is_complete, is_wide;
  /* From a task on, these are the engine's driver's. */
  bool is_due, is_summed;
} bucket_progress;

/* All zeros is an empty one. */
typedef struct workspace {
  plan plan;
  int ranks;
  kernel_tables tables; /* in host memory */
  size_t coefficient_count;
  bool has_norm_slots;          /* they are up to date */
  bool has_checksum;            /* from the latest step */
  struct gpu_workspace *on_gpu; /* NULL on the CPU */
  uint8_t *is_active;           /* for each tensor: some rank has a gradient in this step */
  size_t *statistics_cuts;      /* as the plan's norm_cuts */

  /* About the step under way. */
  bool is_wide;   /* some rank has accumulated, so 16-bit gradients travel as float32 */
  bool is_summed; /* where the update is local, it reads the kept sums */
  bool measures;
  bool overlaps_forward; /* some rank is in halay_step_async */
  bucket_progress *progress;

  /* The CPU's pipeline's. */
  shard_pointers pointers;

  size_t *rank_tables;
} workspace;

/* Extends the plan and the host's tables. After a failure they need workspace_truncate. */
halay_status workspace_extend(workspace *self, const plan_input *input);
/* Undoes workspace_extend. `before` is a copy of the struct from then. */
void workspace_truncate(workspace *self, const workspace *before);
/* Any new block moves the later ranks' slots, so this is left until a step needs them. It
 * allocates nothing. */
void workspace_number_norms(workspace *self);
void workspace_free(workspace *self);

/* The first bucket that ends after `block`. */
size_t bucket_of(const workspace *self, size_t block);
size_t norm_slot_count(const workspace *self);

/* All ranks get the same answer. */
bool is_bucket_active(const workspace *self, const plan_bucket *bucket);

/* Scalars, updates and rules lie end to end, so that one copy takes a step's tables to a GPU. */
size_t step_tables_bytes(size_t tensors, size_t coefficients);
void step_tables_place(kernel_tables *tables, void *memory);

#endif
