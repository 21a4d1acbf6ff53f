/* The arguments of one kernel launch: an operation over a range of blocks.
 *
 * Tensors lie end to end in a "flat" index space, which is cut into blocks that never straddle a
 * tensor. CUDA's blocks are always called thread blocks here. A kernel_args, its kernel_tables and
 * its two lists are in host memory; everything else is on the device that runs the kernel. */
#pragma once

#include "kernels/optimizers.h"

#include <halay/dtype.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Changing either constant changes results, because they fix the order in which norms are summed.
 * Term i is added to accumulator i % NORM_ACCUMULATORS, and then the upper half of the accumulators
 * is added to the lower until one is left. That order sums a block's elements, then in double a
 * tensor's blocks, then the tensors. 128 suits every SIMD width, and a warp with 128-bit loads. */
enum { BLOCK_LENGTH = 2048, NORM_ACCUMULATORS = 128 };

/* Tensors start at multiples of this in the flat space, so that blocks start on a cache line even
 * in a 16-bit type. */
enum { TENSOR_ALIGNMENT = 32 };

/* A GPU launch takes at most this many sources, and as many destinations. The limit is a power of
 * two, so that the reduce kernels can add more sources in runs of this length, in the same tree. */
enum { MAX_GPU_OPERANDS = 8 };

typedef struct kernel_block {
  uint64_t flat;  /* its first element in the flat space */
  uint64_t state; /* its first element in this rank's state arrays */
  uint32_t tensor;
  uint32_t length;
  uint32_t norm_index; /* its entry in kernel_tables.norms */
} kernel_block;

typedef struct kernel_tensor {
  /* This rank's own, with no alignment beyond the type's. A NULL gradient reads as zeros. */
  void *weights, *grad;
  /* These are indexed by kernel_block.state. If `master` is set, an optimizer reads and updates it,
   * and copies the result to the weights; see refreshes_masters. If `scratch` is set, kernels store
   * the sum or the direction u there; otherwise they overwrite the gradient. A 16-bit tensor needs
   * both. */
  float *m, *v, *master, *scratch;
  uint64_t flat;
  uint32_t first_block, block_count;
  bool is_held; /* this rank updates at least part of it */
} kernel_tensor;

#define NOT_UPDATED UINT32_MAX

/* One tensor's update in this step. Kernels skip a tensor whose index is NOT_UPDATED. */
typedef struct kernel_update {
  uint32_t coefficients_index;
  float adapted_lr; /* lr times the trust ratio, if there is one */
} kernel_update;

/* A block's sums of squares. */
typedef struct kernel_norms {
  float weights; /* after KERNEL_SUM_NORM: 0, or NaN if an element of the gradient is not finite */
  float direction; /* of the gradient after KERNEL_SUM_NORM; of u after an optimizer */
} kernel_norms;

/* A block's two sums of squares, and how many elements of its gradient are not finite. */
typedef struct kernel_statistics {
  float gradient, weights, non_finite;
} kernel_statistics;

/* The kernel_norms of many blocks, added up. */
typedef struct __attribute__((aligned(16))) kernel_sums {
  double weights, direction;
} kernel_sums;

/* A step and a tensor, packed so that an atomic maximum keeps the earliest step and its first
 * tensor. Zero means none. */
typedef unsigned long long step_and_tensor;

KERNEL_INLINE step_and_tensor pack_step_and_tensor(uint32_t step, uint32_t tensor) {
  return ~((step_and_tensor)step << 32 | tensor);
}
KERNEL_INLINE uint32_t step_of(step_and_tensor packed) { return (uint32_t)(~packed >> 32); }
KERNEL_INLINE uint32_t tensor_of(step_and_tensor packed) { return (uint32_t)~packed; }

/* Where kernels first found NaN or infinity. This lasts across steps, until the host clears it. */
typedef struct kernel_non_finite {
  step_and_tensor in_weights;  /* an update wrote it to the weights or the state */
  step_and_tensor in_gradient; /* KERNEL_CLIP found it first, and has skipped every step since */
  uint32_t skipped_steps;      /* the number of steps skipped for that reason */
} kernel_non_finite;

/* Values that one kernel sets and the next reads, without a round trip through the host. */
typedef struct kernel_scalars {
  kernel_non_finite non_finite; /* first, so that a step's upload can leave it out */
  uint32_t step;                /* the step number to record in non_finite */
  /* The gradient is the sum of the sources times both factors. `unscale` is a power of two, and is
   * separate so that a large loss scale cannot make `grad_scale` subnormal. */
  float unscale, grad_scale;
  bool skips; /* this step must change no weight and no state */
  double grad_norm;
  uint32_t checksum;
  unsigned finished_thread_blocks; /* a counter for clip_kernel, which is 0 between launches */
} kernel_scalars;

typedef struct kernel_tables {
  const kernel_block *blocks;
  const kernel_tensor *tensors;
  size_t tensor_count;
  kernel_coefficients *coefficients;
  kernel_update *updates; /* one per tensor */
  kernel_norms *norms;    /* one per block */
  kernel_sums *sums;      /* one per tensor, on a GPU */
  kernel_scalars *scalars;
  kernel_statistics *statistics; /* laid out like the norms */
  const float *zeros;            /* one block, which stands in for a NULL gradient */
} kernel_tables;

#define ENUMERATE_OP(name, op, traits) op,

/* "The sum" adds the sources in float32, as a pairwise tree whose left side holds the largest power
 * of two: ((0 + 1) + (2 + 3)) + 4. The sum, or the new weights, also go to every destination. */
typedef enum kernel_op {
  KERNEL_SUM,                /* stores the sum in the tensor's scratch, or else its gradient */
  KERNEL_SUM_NORM,           /* KERNEL_SUM, and takes the norms of the scaled gradient */
  KERNEL_PACK,               /* stores the sum only in the destinations */
  KERNEL_PACK_AND_ZERO,      /* KERNEL_PACK, then KERNEL_ZERO */
  KERNEL_ZERO,               /* zeroes the tensor's gradient; reads no sources */
  KERNEL_PACK_WEIGHTS,       /* KERNEL_PACK, but a NULL source means the tensor's weights */
  KERNEL_UNPACK_WEIGHTS,     /* stores the sum as the tensor's weights */
  KERNEL_CHECKSUM,           /* adds the weights' float32 bits to the checksum; reads no sources */
  KERNEL_CHECKSUM_GRADIENTS, /* KERNEL_CHECKSUM, of the tensor's gradient */
  KERNEL_REFRESH_MASTERS,    /* copies each 16-bit weight over a master that rounds otherwise */
  /* clang-format off */
  FOR_EACH_OPTIMIZER(ENUMERATE_OP) /* updates the weights and the state from the sum */
  KERNEL_APPLY_DIRECTION, /* updates the weights from the stored u; reads no sources */
  /* clang-format on */
  /* The last two operations read the norms of all tensors, and ignore the range of blocks. */
  KERNEL_CLIP,        /* sets grad_norm and skips, and lowers grad_scale to meet max_grad_norm */
  KERNEL_TRUST_RATIOS /* sets each held tensor's adapted_lr */
} kernel_op;

/* What KERNEL_CLIP compares the gradient's norm with. */
typedef struct clip_limits {
  float max_grad_norm;  /* infinity for none */
  float skip_grad_norm; /* 0 for no limit; a limit requires `may_skip` */
  bool may_skip; /* a gradient that is not finite skips only this step, and is not recorded */
} clip_limits;

typedef struct kernel_args {
  kernel_op op;
  const kernel_tables *tables;
  size_t first_block, end_block;
  halay_dtype tensor_type; /* of the tensors' own weights and gradients */
  halay_dtype source_type, destination_type;
  bool includes_frozen; /* does not skip NOT_UPDATED tensors; never set for an optimizer */

  /* Element 0 of each source and destination is flat element `origin`. A NULL source means the
   * tensors' own gradients. With no sources, the kernel reads the sum that an earlier launch
   * stored. Destinations are 64-byte aligned, and a destination may also be a source. */
  uint64_t origin;
  const void *const *sources;
  void *const *destinations;
  int source_count, destination_count;

  clip_limits limits;
  bool wants_statistics; /* fills kernel_tables.statistics, if can_take_statistics(op) */
  bool discards_sum;     /* KERNEL_SUM_NORM stores only norms; it must have no destination */
  /* GPUs only, and optional. An operation on blocks does nothing if the flag is set, which means
   * that NCCL was aborted before it finished the collective that makes the kernel's input. */
  const uint32_t *abort_flag;

  /* The rest are hints, which a GPU ignores. With `may_fuse_apply`, an optimizer with trust ratios
   * also applies its direction, while it is still in cache, to each small tensor that lies wholly
   * in the range. It marks those tensors NOT_UPDATED, so that KERNEL_APPLY_DIRECTION skips them. */
  bool may_fuse_apply;
  /* The launch must not use the thread pool, because another thread may be using it. */
  bool single_threaded;
  /* Other processors read the destinations next, so stores should bypass the cache. */
  bool streaming;
} kernel_args;
