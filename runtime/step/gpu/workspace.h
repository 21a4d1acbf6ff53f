/* What a step needs on a GPU beyond the host's workspace, made at commit. */
#pragma once

#include "collectives/transport/gpu/transport.h"
#include "core/containers/list.h"
#include "runtime/optimizer.h"

typedef struct gpu_bucket {
  event_handle completed, allgathered;
  bool is_active;
} gpu_bucket;

/* A staging area is where a bucket is packed, summed and unpacked. Buckets alternate between two
 * areas, each with its own stream, so that one bucket's kernels overlap another's NCCL call. */
typedef struct staging_area {
  stream_handle stream;
  event_handle event; /* orders that stream and the transport's */
  /* `packed` has room for a bucket in float32, and `inbox` for every rank's copy of one shard. */
  char *packed, *inbox;
  uint32_t *abort_flag;
} staging_area;

enum { STAGING_AREAS = 2 };

/* Blocks of one algorithm and type that this rank updates, which lie together in tables.blocks. */
typedef struct held_run {
  const algorithm_descriptor *algorithm;
  halay_dtype type;
  size_t first, end;
} held_run;

/* What the host reads later, without holding up the step. */
typedef struct pinned_results {
  kernel_scalars clip_result;
  uint32_t checksum;
} pinned_results;

typedef struct gpu_workspace {
  gpu_context *gpu;
  /* Until its commit ends, a new workspace keeps the one that it replaces, in case of a failure. */
  bool is_provisional;
  struct gpu_workspace *replaces;
  list allocations;
  kernel_tables tables;
  held_run *held_runs; /* one for each algorithm and type, so that a pass needs few launches */
  size_t held_run_count;
  staging_area areas[STAGING_AREAS];
  size_t area_count; /* 0 if every bucket travels in place */

  gpu_bucket *buckets;
  size_t bucket_count;
  size_t first_unawaited_bucket; /* new weights arrive in the order of the buckets */

  pinned_results *pinned;
  device_view view;
} gpu_workspace;

/* The executor's `wire_type`. */
halay_dtype gpu_wire_type(const halay_optimizer *optimizer, const section *part, bool as_float32);
/* If this is false, NCCL sums. It rounds 16 bits at every hop, which only `compression` permits. */
bool gpu_sums_in_fixed_order(const halay_optimizer *optimizer, halay_dtype wire_type);

/* These are the executor's `extend`, `end_commit` and `release`. */
halay_status gpu_workspace_create(halay_optimizer *optimizer);
void gpu_workspace_end_commit(halay_optimizer *optimizer, bool succeeded);
void gpu_workspace_release(halay_optimizer *optimizer);
