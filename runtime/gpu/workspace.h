/* What a step needs on a GPU beyond the host's workspace, made at commit. */
#ifndef HALAY_RUNTIME_GPU_WORKSPACE_H
#define HALAY_RUNTIME_GPU_WORKSPACE_H

#include "collectives/gpu/gpu.h"
#include "core/list.h"
#include "runtime/workspace.h"

/* A bucket's progress through one step. */
typedef struct gpu_bucket {
  event_handle completed, published;
  struct halay_optimizer *optimizer;
  size_t ready_blocks;
  bool has_gradient, is_complete, is_reduced, is_active;
} gpu_bucket;

typedef struct gpu_workspace {
  gpu *owner;
  list allocations;
  kernel_tables tables;
  /* The blocks that this rank updates, as one run of tables.blocks, so that one launch does all. */
  size_t first_held, end_held;
  /* Each has room for a bucket: adopted tensors on their way, and the peers' copies of a shard. */
  char *staging, *inbox;
  size_t staging_bytes;

  gpu_bucket *buckets;
  size_t bucket_count;
  size_t first_unawaited_bucket; /* new weights arrive from the first up */
  parcel *parcels;               /* for each rank */

  uint32_t *checksum; /* pinned */
  event_handle checksum_copied;
} gpu_workspace;

typedef struct gpu_needs {
  bool holds_all_blocks, has_adopted_tensors, sums_in_fixed_order;
} gpu_needs;

/* Sets work->on_gpu, on failure too. The plan's tensors have their pointers. */
halay_status gpu_workspace_create(workspace *work, gpu *owner, gpu_needs needs,
                                  stream_handle stream);
void gpu_workspace_free(gpu_workspace *self);

#endif
