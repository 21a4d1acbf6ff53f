/* A sampler splits a data set into batches. The global batches depend only on the seed and the
 * epoch, and each rank gets a consecutive share of each batch. No sample is repeated as padding. */
#ifndef HALAY_SAMPLER_H
#define HALAY_SAMPLER_H

#include <halay/context.h>
#include <stdbool.h>

typedef struct halay_sampler halay_sampler;

typedef struct halay_sampler_options {
  size_t size;
  bool in_order;  /* no shuffling, as for evaluation */
  bool drop_last; /* leave out an epoch's last batch if it is short */
  uint64_t seed;
  /* If this is above 0, shares consist of whole micro-batches of this size, and are dealt as
   * halay_set_micro_batches expects. A share may then be larger than the global batch size divided
   * by the ranks. */
  int64_t micro_batch_size;
} halay_sampler_options;

#define HALAY_SAMPLER_DEFAULTS .size = sizeof(halay_sampler_options)

/* Collective, with the same arguments on all ranks. The caller owns the result. There may be up to
 * 2^48 samples, and 2^31 in a global batch. */
HALAY_API halay_status halay_sampler_create(halay_context *context, int64_t samples,
                                            int64_t global_batch_size,
                                            const halay_sampler_options *options,
                                            halay_sampler **sampler);
/* NULL is ignored. */
HALAY_API void halay_sampler_destroy(halay_sampler *sampler);

typedef struct halay_batch {
  size_t size;
  int64_t epoch, index;   /* which batch this is */
  int64_t global_count;   /* the batch's samples on all ranks; 0 marks the epoch's end */
  int64_t first, count;   /* this rank's share of the batch, which may be empty */
  const int64_t *samples; /* `count` sample indices, valid until the next call */
} halay_batch;

#define HALAY_BATCH_DEFAULTS .size = sizeof(halay_batch)

/* Each epoch ends with one empty batch, and the next call begins the next epoch. halay_step refuses
 * a step on the empty batch, and a step on unequal shares without halay_set_sample_weight. */
HALAY_API halay_status halay_sampler_next(halay_sampler *sampler, halay_batch *batch);

/* Each returns -1 for NULL. The position is the number of samples used so far in this epoch. */
HALAY_API int64_t halay_sampler_steps_per_epoch(const halay_sampler *sampler);
HALAY_API int64_t halay_sampler_epoch(const halay_sampler *sampler);
HALAY_API int64_t halay_sampler_position(const halay_sampler *sampler);
HALAY_API halay_status halay_sampler_seek(halay_sampler *sampler, int64_t epoch, int64_t position);

#endif
