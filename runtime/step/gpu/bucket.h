/* One bucket's transfers between GPUs: NCCL calls on the link's stream, and kernels around them on
 * the stream of a staging area. Buckets are given by their index in the plan. */
#ifndef HALAY_RUNTIME_STEP_GPU_BUCKET_H
#define HALAY_RUNTIME_STEP_GPU_BUCKET_H

#include "runtime/optimizer.h"

/* Waits for the bucket's `completed` event, and leaves the sum where the update reads it. */
halay_status bucket_reduce(halay_optimizer *optimizer, size_t index, halay_dtype wire_type);

/* Whether the bucket's weights are gathered where they lie, with no staging. */
bool bucket_allgathers_in_place(const halay_optimizer *optimizer, size_t index);
/* Brings each owner's weights to the other ranks, and records the `published` events. More than one
 * bucket, up to MAX_SPANS, must all publish in place, and go in one NCCL group. */
halay_status bucket_allgather(halay_optimizer *optimizer, size_t first, size_t end);

#endif
