/* Tensors taken end to end as one, and the three stages of reducing them: into the type that
 * travels, across the ranks, and back. */
#ifndef HALAY_COLLECTIVES_OPS_FUSION_H
#define HALAY_COLLECTIVES_OPS_FUSION_H

#include "collectives/ops/ops.h"

/* A place among the tensors that only moves forward. */
typedef struct cursor {
  size_t tensor, start; /* the element at which that tensor starts */
} cursor;

typedef struct fusion {
  fabric *medium;
  const segment *tensors;
  size_t length;
  formula packing, reducing, unpacking;
  size_t wire_width;
  bool has_no_joined_ranks; /* so that every rank has the tensors in memory */
} fusion;

/* The next piece of elements `first` to `end` that lies in one tensor, with that tensor's pointers.
 */
segment fusion_piece(const fusion *self, cursor *at, size_t first, size_t end);

/* Between the tensors and `wire`, which is where element `first` goes. */
halay_status fusion_pack(const fusion *self, cursor *at, size_t first, size_t end, char *wire);
halay_status fusion_unpack(const fusion *self, cursor *at, size_t first, size_t end,
                           const char *wire);

halay_status allreduce_on_host(const fusion *self);
halay_status allreduce_on_gpu(fusion *self);

#endif
