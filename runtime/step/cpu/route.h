/* A route says how a bucket travels in one pass. Data that lies in Halay's memory in the right type
 * is sent from there, in one slice. Anything else is copied through staging, in as many slices as
 * that takes. */
#pragma once

#include "runtime/optimizer.h"

typedef enum allgathered_values {
  ALLGATHER_NOTHING,
  ALLGATHER_SUMS,
  ALLGATHER_WEIGHTS
} allgathered_values;

typedef struct pass {
  kernel_op op;
  allgathered_values allgathers;
  bool is_early; /* it runs during the backward pass, over the buckets that are due */
  bool is_local; /* only this host's ranks take part, each with the shards that it holds */
  const algorithm_descriptor *algorithm; /* whose sections it covers, or ALL_ALGORITHMS */
} pass;

/* The reduce-scatter to the shards' owners, or the allgather from them. */
typedef struct route_direction {
  bool is_used, is_staged;
  halay_dtype type;
  size_t offset; /* of the flat space in the section's memory, unless staged */
} route_direction;

/* Every rank chooses the same route. */
typedef struct route {
  const plan_bucket *bucket;
  const section *section;
  host_transport *transport;
  route_direction reduce_scatter, allgather;
  halay_dtype source_type;           /* that of the hosts' partial sums, if there are any */
  bool may_fuse_apply, discards_sum; /* as in kernel_args */
  bool reads_own_gradients; /* all ranks' gradients are equal, so this rank's replace the sum */
  /* The owner only writes its sum to staging, and then unpacks it if it holds the shard. */
  bool stages_own_sum;
} route;

route route_choose(const halay_optimizer *optimizer, pass what, size_t bucket);

/* The first of the bucket's blocks that fall to `rank` of the route's transport. */
static inline size_t route_first_block(const route *how, const plan *planned, int rank) {
  int ranks = how->transport->comm->topology.size;
  return how->bucket->block_cuts[first_shard_of(rank, ranks, planned->ranks)];
}

typedef struct slice {
  route route;
  size_t *first_blocks, *end_blocks; /* for each rank of the route's transport */
} slice;

/* Cuts the bucket's next slice, from work.next_blocks on, and describes it in the transfer, whose
 * buffer_index is set. Returns whether any block is left. */
bool route_slice(const halay_optimizer *optimizer, const route *how, slice *result, transfer *next);
