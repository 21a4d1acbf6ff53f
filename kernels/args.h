/* One launch of a kernel: an operation over a run of blocks, from any number of tensors.
 *
 * Tensors lie end to end in a "flat" index space, cut into blocks that never straddle a tensor. A
 * job and its lists are the host's; all that they point to is on the device that runs it. */
#ifndef HALAY_KERNELS_ARGS_H
#define HALAY_KERNELS_ARGS_H

#include "kernels/optimizers.h"

#include <halay/dtype.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These two fix the order in which norms are summed, so changing either changes results. Term i
 * goes to lane i % NORM_ACCUMULATORS, and the lanes are then folded in halves. The terms are a
 * block's elements; then, in double, a tensor's blocks; then a model's tensors. 128 lanes suit
 * every vector width, and a warp with 128-bit loads. */
enum { BLOCK_LENGTH = 2048, NORM_ACCUMULATORS = 128 };

/* Tensors start at multiples of this in the flat space, so that blocks start on a cache line even
 * in a 16-bit type. */
enum { TENSOR_ALIGNMENT = 32 };

/* One cache line of master weights. */
enum { PROBE_LENGTH = 16 };

/* The most sources, and the most destinations, in one job on a GPU. A power of two, so that a
 * longer list can be summed in groups without changing the tree. */
enum { MAX_GPU_OPERANDS = 8 };

typedef struct kernel_block {
  uint64_t flat;  /* its first element in the flat space */
  uint64_t state; /* its first element in this rank's state arrays */
  uint32_t tensor;
  uint32_t length;
  uint32_t norm_slot; /* its entry in kernel_tables.norms */
} kernel_block;

typedef struct kernel_tensor {
  void *weights, *grad; /* this rank's own, with no alignment beyond the type's */
  /* Indexed by kernel_block.state. With `master`, that is what is read and updated, and the
   * weights receive a copy. With `scratch`, the sum and LAMB's u are kept there instead of in the
   * gradient. A 16-bit tensor needs both. */
  float *m, *v, *master, *scratch;
  uint64_t flat;
  uint32_t first_block, block_count;
  bool is_held; /* this rank updates at least part of it */
} kernel_tensor;

#define NOT_UPDATED UINT32_MAX

/* What one tensor does in this step. A job passes over a tensor with NOT_UPDATED. */
typedef struct kernel_update {
  uint32_t coefficients_index;
  float adapted_lr; /* lr times the trust ratio */
} kernel_update;

/* A block's sums of squares. */
typedef struct kernel_norms {
  float weights; /* after KERNEL_SUM_NORM: 0, or NaN if an element of the gradient is not finite */
  float direction; /* of the gradient after KERNEL_SUM_NORM; of LAMB's u after its moments */
} kernel_norms;

/* What a job that `measures` finds in a block: sums of squares, and a count. */
typedef struct kernel_statistics {
  float gradient, weights, non_finite;
} kernel_statistics;

/* kernel_norms for many blocks. */
typedef struct __attribute__((aligned(16))) kernel_sums {
  double weights, direction;
} kernel_sums;

/* A step and a tensor, packed so that an atomic maximum keeps the earliest step and its first
 * tensor. 0 stands for none. */
typedef unsigned long long step_and_tensor;

KERNEL_INLINE step_and_tensor pack_step_and_tensor(uint32_t step, uint32_t tensor) {
  return ~((step_and_tensor)step << 32 | tensor);
}
KERNEL_INLINE uint32_t step_of(step_and_tensor packed) { return (uint32_t)(~packed >> 32); }
KERNEL_INLINE uint32_t tensor_of(step_and_tensor packed) { return (uint32_t)~packed; }

/* Where kernels have found NaN or infinity. It stays from step to step, until the host clears it.
 */
typedef struct kernel_non_finite {
  step_and_tensor in_weights;  /* an update has written one to the weights or the state */
  step_and_tensor in_gradient; /* KERNEL_CLIP found one in time, and has skipped every step since */
  uint32_t skipped_steps;      /* how many those are */
} kernel_non_finite;

/* Values that one kernel decides and the next reads, with no trip through the host. */
typedef struct kernel_scalars {
  kernel_non_finite non_finite; /* first, so that a step's upload can leave it out */
  uint32_t step;                /* the number to put there */
  /* The gradient is the sum of the sources times these two. The first is a power of two, apart so
   * that a great loss scale cannot make the second subnormal. */
  float unscale, grad_scale;
  bool skips; /* the step is to change no weight and no state */
  double grad_norm;
  uint32_t checksum;
  unsigned finished_thread_blocks; /* how a GPU's last group of threads knows itself; 0 between
                                      launches */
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
} kernel_tables;

#define ENUMERATE_OP(name, op, traits) op,

/* "The sum" is that of the sources, in float32, as a pairwise tree whose left side holds the
 * greatest power of two: ((0 + 1) + (2 + 3)) + 4. Results also go to every destination. */
typedef enum kernel_op {
  KERNEL_SUM,            /* the sum becomes the tensor's gradient */
  KERNEL_SUM_NORM,       /* likewise, with the norms of the gradient that it gives */
  KERNEL_PACK,           /* the sum goes to the destinations alone */
  KERNEL_PACK_AND_ZERO,  /* likewise, and the tensor's gradient becomes zero */
  KERNEL_ZERO,           /* the tensor's gradient becomes zero; reads no sources */
  KERNEL_PACK_WEIGHTS,   /* KERNEL_PACK, but the tensors' own source is their weights */
  KERNEL_UNPACK_WEIGHTS, /* the sum becomes the tensor's weights */
  KERNEL_CHECKSUM, /* adds the weights' bits, as float32, into the checksum; reads no sources */
  KERNEL_REFRESH_MASTERS, /* a master weight that does not round to its weight becomes that weight
                           */
  /* clang-format off */
  FOR_EACH_OPTIMIZER(ENUMERATE_OP) /* updates the weights and the state from the sum */
  KERNEL_APPLY_DIRECTION, /* updates w from the u that an optimizer left; reads no sources */
  /* clang-format on */
  /* Compares the first PROBE_LENGTH weights of each block with their master weights. If one
   * differs, KERNEL_REFRESH_MASTERS is done on that block and on those around it. */
  KERNEL_PROBE_WEIGHTS,
  /* These two read the norms of all tensors, and no blocks. */
  KERNEL_CLIP,        /* sets grad_norm and skips, and lowers grad_scale to meet max_grad_norm */
  KERNEL_TRUST_RATIOS /* sets each held tensor's adapted_lr */
} kernel_op;

typedef struct kernel_args {
  kernel_op op;
  const kernel_tables *tables;
  size_t first_block, end_block;
  halay_dtype tensor_type; /* of the tensors' own weights and gradients */
  halay_dtype source_type, destination_type;
  bool includes_frozen; /* takes in tensors with NOT_UPDATED too; not for the optimizers' operations
                         */

  /* Element 0 of each is flat element `origin`. A NULL source is the tensors' own gradients, and
   * no source at all is the sum that an earlier job kept. Destinations are 64-byte aligned, and one
   * may be a source too. */
  uint64_t origin;
  const void *const *sources;
  void *const *destinations;
  int source_count, destination_count;

  float max_grad_norm;    /* infinity for none */
  bool has_dynamic_scale; /* KERNEL_CLIP then skips only this step, and records nothing */
  bool wants_statistics;  /* for the operations that can_take_statistics */
  bool discards_sum;      /* KERNEL_SUM_NORM, with no destination, takes only the norms */
  /* GPUs only. If this is not NULL and the word is not zero, an operation on blocks does nothing:
   * NCCL was aborted, so the collective that should have made the job's input did not finish. */
  const uint32_t *abort_flag;

  /* Hints, which a GPU ignores. This one lets KERNEL_LAMB also apply a tensor that lies
   * wholly in the job, while it is still in cache. It then gives that tensor NOT_UPDATED, so that
   * KERNEL_APPLY_DIRECTION passes over it. */
  bool may_fuse_apply;
  /* Another thread may be launching too. */
  bool single_threaded;
  /* Other processors read the destinations next, so stores should bypass the cache. */
  bool streaming;
} kernel_args;

#endif
