/* Tensors taken end to end as one, and the three stages of reducing them: into the type that
 * travels, across the ranks, and back. */
#ifndef HALAY_COLLECTIVES_OPS_FUSION_H
#define HALAY_COLLECTIVES_OPS_FUSION_H

#include "collectives/ops/executor.h"

/* A GPU's kernels use their widest accesses only on memory that is aligned to this. */
enum { GPU_ACCESS_BYTES = 16 };

/* A place among the tensors that only moves forward. */
typedef struct cursor {
  size_t tensor, start; /* the element at which that tensor starts */
} cursor;

typedef struct fusion {
  op_executor *executor;
  const segment *tensors;
  /* Each tensor starts at a multiple of `alignment` elements, and `length` includes the gaps. */
  size_t length, alignment;
  formula packing, reducing, unpacking;
  size_t wire_width;
  bool uses_nccl_sum;       /* on GPUs; otherwise Halay's kernel reduces */
  bool has_no_joined_ranks; /* so that every rank has the tensors in memory */
} fusion;

static inline size_t fusion_padded(const fusion *self, size_t length) {
  return (length + self->alignment - 1) & ~(self->alignment - 1);
}

/* The next piece of elements `first` to `end` that lies in one tensor, with that tensor's pointers.
 */
segment fusion_piece(const fusion *self, cursor *at, size_t first, size_t end);

/* Between the tensors and `wire`, which is where element `first` goes. */
halay_status fusion_pack(const fusion *self, cursor *at, size_t first, size_t end, char *wire);
halay_status fusion_unpack(const fusion *self, cursor *at, size_t first, size_t end,
                           const char *wire);

#endif
