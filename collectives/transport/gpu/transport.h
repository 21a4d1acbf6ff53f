/* Collectives on GPU memory. All ranks make the same calls in the same order. Each is queued on the
 * link's one stream, so no two can cross. A buffer "for each rank" has equal parts in rank order.
 */
#ifndef HALAY_COLLECTIVES_TRANSPORT_GPU_TRANSPORT_H
#define HALAY_COLLECTIVES_TRANSPORT_GPU_TRANSPORT_H

#include "collectives/transport/gpu/gpu_context.h"

typedef struct gpu_link gpu_link;

typedef struct span {
  void *memory;
  size_t bytes;
} span;

/* The most spans in one call. */
enum { MAX_SPANS = 32 };

struct gpu_link {
  transport_choice kind;
  stream_handle stream;
  event_handle marker;
  /* Otherwise a call waits for the other ranks, and for the GPU. */
  bool only_queues;

  halay_status (*broadcast)(gpu_link *self, const span *spans, size_t count, int root);
  /* Each span is a buffer for each rank. */
  halay_status (*allgather)(gpu_link *self, const span *spans, size_t count);
  /* As set_exchange. */
  halay_status (*exchange)(gpu_link *self, const parcel *parcels);

  /* Optional: sums in place, in an order of the link's own. Reduce-scatter leaves each rank the sum
   * of its own part. The type is float32, or a 16-bit one, which is rounded after each addition. */
  halay_status (*allreduce)(gpu_link *self, void *values, size_t length, halay_dtype type);
  halay_status (*reduce_scatter)(gpu_link *self, void *parts, size_t length_each, halay_dtype type);

  void (*destroy)(gpu_link *self);
};

/* In an exchange every GPU sends its own copy to every other. Where a host has many GPUs, or there
 * are many in all, the link's own sum costs less even at twice the width. */
static inline bool link_prefers_nccl_sum(const gpu_link *link, const set_layout *layout) {
  enum { MAX_RANKS_TO_EXCHANGE = 64 };
  return link->allreduce && layout->host_count > 1 &&
         (layout->size > 2 * layout->host_count || layout->size > MAX_RANKS_TO_EXCHANGE);
}

/* The host waits for the link's stream. */
halay_status link_finish(gpu *owner, gpu_link *link);

/* All are collective over `set`. `link` may be set on failure too, to be destroyed. */
halay_status gpu_link_choose(gpu *owner, process_set *set, gpu_link **link);
halay_status nccl_link_create(gpu *owner, process_set *set, gpu_link **link);
halay_status pinned_link_create(gpu *owner, process_set *set, gpu_link **link);

#endif
