/* Records which batches a sampler has given out, and which of them have been trained on. With that
 * record, halay_step refuses three mistakes: a step on the empty batch that ends an epoch, an
 * unweighted mean of unequal shares, and a `reproducible` step that lacks halay_set_micro_batches.
 *
 * A program never says which sampler its gradients come from, so Halay infers that from the order
 * of the calls. If a correct program could have made those calls, as in an evaluation, the step
 * goes on. */
#pragma once

#include "runtime/checkpoint/checkpoints.h"

#include <pthread.h>

typedef struct sampler_progress {
  int64_t new_batches;         /* given since the latest halay_accumulate or step */
  int64_t waiting_batches;     /* given and not yet stepped on, as when a loader prefetches */
  int64_t accumulated_batches; /* the waiting batches that are in the accumulators */
  bool has_accumulated_empty;  /* the first accumulated micro-batch was the empty batch */
  bool is_at_epoch_end;        /* the latest batch was the empty one, and no step has followed it */
  bool is_accumulated;         /* the accumulated gradients come from this sampler */
  /* The size of the latest batch, and of an accumulated one, if its shares were unequal; else 0. */
  int64_t unequal_latest, unequal_accumulated;
} sampler_progress;

typedef struct sampler_usage {
  halay_context *context; /* NULL after the context's shutdown */
  const tracked_state *tracked;
  bool in_order, deals_micro_batches;
  int64_t batches_per_epoch;
  uint32_t first_optimizer; /* the number of the first to step on a batch, or 0 */
  pthread_mutex_t lock;     /* guards `progress`, since a loader may have its own thread */
  sampler_progress progress;
} sampler_usage;

/* The context's list of samplers must have room. Either the sampler or the context may be destroyed
 * first. */
void sampler_usage_attach(sampler_usage *self, halay_context *context);
void sampler_usage_destroy(sampler_usage *self);
void sampler_usage_detach_all(halay_context *context);

void sampler_usage_note_batch(sampler_usage *self, int64_t global_count, bool has_equal_shares);
void sampler_usage_note_seek(sampler_usage *self);
/* The optimizer calls this before it counts the micro-batch. */
void sampler_usage_note_accumulate(const halay_optimizer *optimizer);
void sampler_usage_note_step(const halay_optimizer *optimizer);

/* A failure leaves the gradients as they are, so the program can fix the mistake and step again. */
halay_status sampler_usage_check_step(const halay_optimizer *optimizer);
