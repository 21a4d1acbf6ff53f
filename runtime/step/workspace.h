/* The tables that a step writes. A commit makes them, so that a plain step allocates nothing. */
#pragma once

#include "collectives/transport/host/transport.h"
#include "core/device/gpu_device.h"
#include "runtime/sharding/plan.h"

/* One slice's lists, each with an entry for each rank. They share the first one's allocation. */
typedef struct slice_lists {
  size_t *first_blocks, *end_blocks;
  size_t *reduce_scatter_bounds, *allgather_bounds; /* each has the starts and then the ends */
} slice_lists;

/* How far one bucket has come in the step under way. */
typedef struct bucket_progress {
  struct halay_optimizer *optimizer;
  size_t ready_blocks;
  bool has_gradient, is_complete, as_float32;
  /* Once the bucket's task is submitted, only the thread that drives the engine may touch these. */
  bool is_due, is_summed;
} bucket_progress;

/* Where the kernels read the tables, and where the host reads their results. On the CPU these point
 * into the host's own tables, and the events are NULL. */
typedef struct device_view {
  const kernel_tables *tables;
  kernel_scalars *clip_result; /* valid after the event clip_result_copied */
  const uint32_t *checksum;    /* valid after the event checksum_copied */
  event_handle clip_result_copied, checksum_copied;
  uint32_t *abort_flag; /* as in kernel_args; NULL unless GPUs communicate */
  size_t staging_bytes; /* on a GPU; the host's staging belongs to its transports */
} device_view;

/* All zeros is an empty one. */
typedef struct workspace {
  kernel_tables tables; /* in host memory */
  device_view device;
  size_t coefficient_count;
  size_t block_capacity; /* of the tables of norms and statistics */
  bool has_norm_indices; /* the plan's norm indices are up to date */
  size_t *cuts;          /* scratch for comm_allgather_ragged */
  sendrecv *sendrecvs;   /* scratch for an exchange, with one for each rank */

  uint8_t *is_active; /* for each tensor: some rank has a gradient in this step */
  bucket_progress *progress;
  bool is_summed;    /* a local update reads the stored sums instead of this rank's gradients */
  bool has_checksum; /* the latest step took a checksum of the weights */

  struct matrix_workspace *matrices; /* NULL unless some tensor has a matrix phase */

  /* The executors' own. */
  shard_pointers pointers;
  size_t *next_blocks; /* each rank's, in the bucket that is being sliced */
  slice_lists slices[MAX_IN_FLIGHT];
  struct gpu_workspace *gpu;
} workspace;

/* Grows the tables from the plan `before` to `planned`. After a failure they still fit `before`. */
halay_status workspace_extend(workspace *self, const plan *before, const plan *planned);
/* Follows the plan's arrays, which a commit may have moved even if it failed. */
void workspace_end_commit(workspace *self, const plan *planned, bool succeeded);
/* Any new block moves the later ranks' norm indices, so they are numbered only when a step needs
 * them. This allocates nothing. */
void workspace_assign_norm_indices(workspace *self, plan *planned);
void workspace_free(workspace *self);

/* Whether any of the bucket's tensors is active. All ranks get the same answer. */
bool is_bucket_active(const workspace *self, const plan *planned, size_t bucket);

/* Scalars, updates and coefficients lie end to end, so that one copy takes them to a GPU. */
size_t step_tables_bytes(size_t tensors, size_t coefficients);
void step_tables_place(kernel_tables *tables, void *memory);
