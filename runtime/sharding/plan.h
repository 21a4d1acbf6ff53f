/* The plan is the sharding of ZeRO-1. The tensors of a section lie end to end in a "flat" index
 * space, which is cut into blocks. Runs of blocks form buckets, and each bucket has one shard for
 * each rank. Each commit appends sections, and earlier offsets and owners stay as they were, so no
 * state ever has to move. */
#pragma once

#include "core/containers/buffer.h"
#include "kernels/args.h"

typedef struct plan_input {
  int rank, size;
  int first_held, end_held; /* the shards whose state this rank keeps */
  /* NCCL needs a bucket's shards to be equally long, and likewise the ranks' runs of norms. The
   * flat space is padded for that, so a bucket may exceed its length by a block or two for each
   * rank. */
  bool equal_shards;

  const double *shares;               /* for unequal shards, as in comm_topology; or NULL */
  size_t tensor_count, section_count; /* of the new ones, which the arrays number from 0 */
  const size_t *tensor_lengths;
  const size_t *tensor_sections;
  const size_t *bucket_lengths; /* the most elements in a bucket, for each section */
} plan_input;

typedef struct plan_bucket {
  size_t section;
  size_t flat;        /* the bucket's first element in the flat space */
  size_t *block_cuts; /* rank r owns blocks block_cuts[r] to block_cuts[r + 1] */
  size_t *cuts;       /* the same boundaries, in elements from the bucket's start */
} plan_bucket;

/* Each section has its own flat space and its own state arrays. */
typedef struct plan_section {
  size_t first_block, end_block;
  size_t flat_length, state_length;
  size_t longest_shard; /* among those that this rank owns */
} plan_section;

/* All zeros is an empty one. */
typedef struct plan {
  int ranks;
  bool equal_shards;
  kernel_tensor *tensors; /* the commit fills in their pointers */
  kernel_block *blocks;
  plan_bucket *buckets;
  buffer cut_tables; /* what the buckets point to */
  plan_section *sections;
  size_t tensor_count, block_count, bucket_count, section_count;
  size_t *owned;     /* each rank's elements so far, unless the shards are equal */
  size_t *norm_cuts; /* bytes of the norms table by owner, so that one exchange shares them all */
} plan;

/* The room that a tensor takes in the flat space. */
size_t plan_padded_length(size_t length);

/* The default length of a bucket on GPUs, for gradients that travel as `wire_width` bytes each. */
size_t plan_gpu_bucket_length(size_t section_length, size_t wire_width, int ranks);

/* Appends zeroed items to the array that `pointer` points to, which may be NULL. The array's
 * capacity is the next power of two, so it seldom moves. */
halay_status grow_table(void *pointer, size_t count, size_t new_count, size_t item_bytes);

/* Adds the input's sections. It leaves the norm indices out of date, so that its time depends only
 * on what it adds. After a failure the caller must call plan_truncate. */
halay_status plan_extend(plan *self, const plan_input *input);
/* Goes back to the counts of `before`, an earlier copy of the struct. */
void plan_truncate(plan *self, const plan *before);
/* Sets norm_cuts and every block's norm_index, so that each rank's norms lie together. */
void plan_assign_norm_indices(plan *self);
void plan_free(plan *self);

/* The first bucket that ends after `block`. */
size_t bucket_of(const plan *self, size_t block);

static inline size_t norm_count(const plan *self) {
  return self->norm_cuts[self->ranks] / sizeof(kernel_norms);
}
