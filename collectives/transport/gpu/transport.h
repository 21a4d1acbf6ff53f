/* A GPU transport runs collectives on GPU memory, over NCCL or over MPI. All ranks make the same
 * calls in the same order. Calls are queued on the transport's one stream, so no two can cross. */
#pragma once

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
  event_handle marker; /* made by the transport, for others to record on `stream` */
  /* If this is false, a call blocks on the other ranks and on the GPU. */
  bool only_queues;

  halay_status (*broadcast)(gpu_transport *self, const span *spans, size_t count, int root);
  /* Each span has equal parts, one for each rank, in rank order. */
  halay_status (*allgather)(gpu_transport *self, const span *spans, size_t count);
  /* As comm_exchange. */
  halay_status (*exchange)(gpu_transport *self, const sendrecv *sendrecvs);

  /* A transport has both of these or neither. They sum in place, in an order that NCCL chooses. The
   * reduce-scatter leaves each rank the sum of its own part. The type is float32, or a 16-bit type,
   * which is rounded at each addition. */
  halay_status (*allreduce)(gpu_transport *self, void *values, size_t length, halay_dtype type);
  halay_status (*reduce_scatter)(gpu_transport *self, void *parts, size_t length_each,
                                 halay_dtype type);

  void (*destroy)(gpu_transport *self);
};

/* In an exchange every GPU sends its own copy to every other. Where a host has many GPUs, or there
 * are many in all, NCCL's own sum costs less, even on elements of twice the width. */
static inline bool is_exchange_too_costly(const gpu_transport *transport,
                                          const comm_topology *topology) {
  enum { MAX_RANKS_TO_EXCHANGE = 64 };
  return transport->allreduce && topology->host_count > 1 &&
         (topology->size > 2 * topology->host_count || topology->size > MAX_RANKS_TO_EXCHANGE);
}
