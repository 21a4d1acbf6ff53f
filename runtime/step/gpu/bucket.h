/* One bucket's transfers between GPUs. NCCL calls run on the transport's stream, and the kernels
 * around them on the stream of a staging area. A bucket is given by its index in the plan. */
#pragma once

#include "runtime/optimizer.h"

/* Waits for the bucket's `completed` event, and leaves the sum where the update reads it. */
halay_status bucket_reduce(halay_optimizer *optimizer, size_t index, halay_dtype wire_type);

/* Whether the bucket's weights are gathered where they lie, with no staging. */
bool bucket_allgathers_in_place(const halay_optimizer *optimizer, size_t index);
/* Allgathers the weights of buckets `first` to `end`, and records their `allgathered` events.
 * Several buckets, up to MAX_SPANS, go in one NCCL group, and must all allgather in place. */
halay_status bucket_allgather(halay_optimizer *optimizer, size_t first, size_t end);
