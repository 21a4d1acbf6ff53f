/* Tensor fusion: several tensors are treated as one array. They are packed into the type that
 * travels, reduced across the ranks, and unpacked. */
#pragma once

#include "collectives/ops/resources.h"

/* A GPU's kernels use their widest accesses only on memory that is aligned to this. */
enum { GPU_ACCESS_BYTES = 16 };

/* A position among the tensors. It only moves forward. */
typedef struct cursor {
  size_t tensor, start; /* the element at which that tensor starts */
} cursor;

typedef struct fusion {
  op_resources *ops;
  const segment *tensors;
  /* Each tensor starts at a multiple of `alignment` elements, and `length` includes the gaps. */
  size_t length, alignment;
  reduce_spec packing, reducing, unpacking;
  size_t wire_width;
  bool uses_nccl_sum; /* on GPUs; otherwise Halay's kernel reduces */
} fusion;

static inline size_t fusion_padded(const fusion *self, size_t length) {
  return (length + self->alignment - 1) & ~(self->alignment - 1);
}

/* Returns the start of elements `first` to `end`, as far as that lies in one tensor. */
segment fusion_piece(const fusion *self, cursor *at, size_t first, size_t end);

/* These copy between the tensors and `wire`, which is the address for element `first`. */
halay_status fusion_pack(const fusion *self, cursor *at, size_t first, size_t end, char *wire);
halay_status fusion_unpack(const fusion *self, cursor *at, size_t first, size_t end,
                           const char *wire);
