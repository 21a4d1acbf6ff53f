/* Collectives on GPU memory. All ranks make the same calls in the same order. Each is queued on the
 * link's one stream, so no two can cross. A buffer "for each rank" has equal parts in rank order.
 */
#ifndef HALAY_COLLECTIVES_GPU_LINK_H
#define HALAY_COLLECTIVES_GPU_LINK_H

#include "collectives/gpu/gpu.h"

typedef struct gpu_link gpu_link;

struct gpu_link {
  transport_choice kind;
  stream_handle stream;
  /* Otherwise a call waits for the other ranks, so none may be made before they have agreed. */
  bool only_queues;

  halay_status (*broadcast)(gpu_link *self, void *memory, size_t bytes, int root);
  halay_status (*allgather)(gpu_link *self, void *parts, size_t bytes_each);
  /* This rank's own part is not copied. */
  halay_status (*alltoall)(gpu_link *self, const void *from, void *to, size_t bytes_each);

  /* Optional: sums in place, in an order of the link's own. Reduce-scatter leaves each rank the sum
   * of its own part. */
  halay_status (*allreduce)(gpu_link *self, float *values, size_t length);
  halay_status (*reduce_scatter)(gpu_link *self, float *parts, size_t length_each);

  /* Optional: reports a fault found in the background; and ends all queued work, for good. */
  halay_status (*check)(gpu_link *self);
  void (*stop)(gpu_link *self);

  void (*destroy)(gpu_link *self);
};

/* All are collective, and set owner->link. That may be set on failure too, for gpu_destroy. */
halay_status gpu_link_choose(gpu *owner, const settings *chosen);
halay_status nccl_link_create(gpu *owner, double timeout_seconds);
halay_status pinned_link_create(gpu *owner);

#endif
