/* Collectives on GPU memory. All ranks make the same calls in the same order. Each is queued on the
 * link's one stream, so no two can cross. A buffer "for each rank" has equal parts in rank order.
 */
#ifndef HALAY_COLLECTIVES_TRANSPORT_GPU_TRANSPORT_H
#define HALAY_COLLECTIVES_TRANSPORT_GPU_TRANSPORT_H

#include "collectives/comm/exchange.h"
#include "core/device/dtype.h"
#include "core/device/gpu_device.h"

typedef struct gpu_transport gpu_transport;

typedef struct span {
  void *memory;
  size_t bytes;
} span;

/* The most spans in one call. */
enum { MAX_SPANS = 32 };

struct gpu_transport {
  transport_choice kind;
  stream_handle stream;
  event_handle marker;
  /* Otherwise a call waits for the other ranks, and for the GPU. */
  bool only_queues;

  halay_status (*broadcast)(gpu_transport *self, const span *spans, size_t count, int root);
  /* Each span is a buffer for each rank. */
  halay_status (*allgather)(gpu_transport *self, const span *spans, size_t count);
  /* As comm_exchange. */
  halay_status (*exchange)(gpu_transport *self, const sendrecv *sendrecvs);

  /* Optional: sums in place, in an order of the link's own. Reduce-scatter leaves each rank the sum
   * of its own part. The type is float32, or a 16-bit one, which is rounded after each addition. */
  halay_status (*allreduce)(gpu_transport *self, void *values, size_t length, halay_dtype type);
  halay_status (*reduce_scatter)(gpu_transport *self, void *parts, size_t length_each,
                                 halay_dtype type);

  void (*destroy)(gpu_transport *self);
};

/* In an exchange every GPU sends its own copy to every other. Where a host has many GPUs, or there
 * are many in all, the link's own sum costs less even at twice the width. */
static inline bool prefers_nccl_sum_for(const gpu_transport *transport,
                                        const comm_topology *topology) {
  enum { MAX_RANKS_TO_EXCHANGE = 64 };
  return transport->allreduce && topology->host_count > 1 &&
         (topology->size > 2 * topology->host_count || topology->size > MAX_RANKS_TO_EXCHANGE);
}

#endif
