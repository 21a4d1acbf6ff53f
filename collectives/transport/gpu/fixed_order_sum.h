/* Halay's own reduce-scatter on GPUs, which the step and allreduce share: an all-to-all, after
 * which a kernel adds the ranks' copies as a pairwise tree. It gives the CPU's bits, whereas NCCL's
 * order depends on the topology, and NCCL rounds a 16-bit sum at every hop. */
#pragma once

#include "collectives/transport/gpu/gpu_context.h"

typedef struct shard_exchange {
  gpu_context *gpu;
  gpu_transport *transport;
  const comm_topology *topology;
  sendrecv *sendrecvs;  /* room for one for each rank */
  char *shards, *inbox; /* each has shard_bytes for each rank, in rank order */
  size_t shard_bytes;
} shard_exchange;

/* Whether a floating-point sum in `type` should be NCCL's, if nothing asks for a fixed order. */
static inline bool uses_nccl_sum(const gpu_transport *transport, const comm_topology *topology,
                                 halay_dtype type) {
  return transport->allreduce && (type == HALAY_F32 || is_exchange_too_costly(transport, topology));
}

/* Collective. Brings the other ranks' copies of this rank's shard into the inbox. */
halay_status fixed_order_exchange(const shard_exchange *self);
/* Reduces those copies and this rank's own. `stream` must have waited for the exchange. */
halay_status fixed_order_reduce(const shard_exchange *self, const reduce_spec *how, void *to,
                                stream_handle stream);
