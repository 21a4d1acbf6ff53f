#include "runtime/sampler/usage.h"

#include <inttypes.h>

void sampler_usage_attach(sampler_usage *self, halay_context *context) {
  pthread_mutex_init(&self->lock, NULL);
  self->context = context;
  list_append(&context->samplers, self);
}

void sampler_usage_destroy(sampler_usage *self) {
  if (self->context) list_remove(&self->context->samplers, self);
  pthread_mutex_destroy(&self->lock);
}

static void detach(void *usage) { ((sampler_usage *)usage)->context = NULL; }

void sampler_usage_detach_all(halay_context *context) { list_clear(&context->samplers, detach); }

void sampler_usage_note_batch(sampler_usage *self, int64_t global_count, bool has_equal_shares) {
  pthread_mutex_lock(&self->lock);
  self->progress.is_at_epoch_end = global_count == 0;
  if (global_count > 0) {
    self->progress.new_batches++;
    self->progress.waiting_batches++;
    self->progress.unequal_latest = has_equal_shares ? 0 : global_count;
  }
  pthread_mutex_unlock(&self->lock);
}

void sampler_usage_note_seek(sampler_usage *self) {
  pthread_mutex_lock(&self->lock);
  self->progress = (sampler_progress){0};
  pthread_mutex_unlock(&self->lock);
}

/* A sampler belongs to the optimizer whose checkpoints track it, or else to the first optimizer
 * that stepped on one of its batches. Other optimizers may have data of their own. */
static bool may_belong_to(const sampler_usage *self, const halay_optimizer *optimizer) {
  if (self->tracked->tracked_by) return self->tracked->tracked_by == optimizer;
  return self->first_optimizer == 0 || self->first_optimizer == optimizer->number;
}

/* Returns whether the latest gradients come from this sampler. If the sampler has given a whole
 * epoch since the previous gradients, or several batches in order, it served an evaluation. */
static bool has_training_batch(const sampler_usage *self) {
  const sampler_progress *now = &self->progress;
  if (now->is_at_epoch_end && now->new_batches >= self->batches_per_epoch) return false;
  if (self->in_order && now->new_batches > 1) return false;
  return now->new_batches > 0 || now->is_at_epoch_end;
}

/* Calls `visit`, under the lock, for each sampler that may belong to the optimizer. */
static void for_each_sampler(const halay_optimizer *optimizer,
                             void (*visit)(sampler_usage *, const halay_optimizer *, void *),
                             void *argument) {
  for (size_t i = 0; i < optimizer->context->samplers.count; i++) {
    sampler_usage *usage = optimizer->context->samplers.items[i];
    if (!may_belong_to(usage, optimizer)) continue;
    pthread_mutex_lock(&usage->lock);
    /* A step or halay_discard_batch has emptied the accumulators. */
    if (optimizer->batch.micro_batches == 0) {
      usage->progress.is_accumulated = usage->progress.has_accumulated_empty = false;
      usage->progress.accumulated_batches = 0;
      usage->progress.unequal_accumulated = 0;
    }
    visit(usage, optimizer, argument);
    pthread_mutex_unlock(&usage->lock);
  }
}

static void note_accumulate(sampler_usage *self, const halay_optimizer *optimizer, void *unused) {
  (void)optimizer, (void)unused;
  sampler_progress *now = &self->progress;
  if (has_training_batch(self)) {
    now->has_accumulated_empty |=
        now->is_at_epoch_end && now->waiting_batches == 0 && !now->is_accumulated;
    now->accumulated_batches += now->new_batches > 0;
    now->is_accumulated = true;
    if (now->unequal_latest) now->unequal_accumulated = now->unequal_latest;
  } else {
    now->is_at_epoch_end = false;
  }
  now->new_batches = now->unequal_latest = 0;
}

void sampler_usage_note_accumulate(const halay_optimizer *optimizer) {
  for_each_sampler(optimizer, note_accumulate, NULL);
}

static void note_step(sampler_usage *self, const halay_optimizer *optimizer, void *unused) {
  (void)unused;
  int64_t waiting = self->progress.waiting_batches;
  if (waiting > 0 && (has_training_batch(self) || self->progress.is_accumulated)) {
    self->first_optimizer = optimizer->number;
    int64_t used = self->progress.accumulated_batches + (self->progress.new_batches > 0);
    waiting -= used < 1 ? 1 : used < waiting ? used : waiting;
  }
  self->progress = (sampler_progress){.waiting_batches = waiting};
}

void sampler_usage_note_step(const halay_optimizer *optimizer) {
  for_each_sampler(optimizer, note_step, NULL);
}

/* Counts of the samplers that a step's gradients may come from. */
typedef struct source_counts {
  int all, empty, unequal, with_micro_batches;
  int64_t unequal_batch_size;
} source_counts;

static void count_source(sampler_usage *self, const halay_optimizer *optimizer, void *counts) {
  const sampler_progress *now = &self->progress;
  bool has_batch = has_training_batch(self);
  if (!has_batch && !now->is_accumulated) return;
  source_counts *sources =
      (source_counts *)counts + (self->tracked->tracked_by == optimizer ? 2 : !self->in_order);
  int64_t unequal =
      has_batch && now->unequal_latest ? now->unequal_latest : now->unequal_accumulated;
  sources->all++;
  sources->with_micro_batches += self->deals_micro_batches;
  sources->empty +=
      now->has_accumulated_empty || (now->is_at_epoch_end && now->waiting_batches == 0);
  /* This is reported once, so that the program can add a batch and step again. */
  self->progress.has_accumulated_empty = false;
  sources->unequal += unequal > 0;
  if (unequal > 0) sources->unequal_batch_size = unequal;
}

halay_status sampler_usage_check_step(const halay_optimizer *optimizer) {
  bool has_samples = optimizer->batch.has_sample_weight && optimizer->batch.sample_weight > 0;
  bool lacks_total = optimizer->layout.reproducible && optimizer->batch.total_micro_batches == 0;
  if ((has_samples && !lacks_total) || optimizer->batch.has_joined) return HALAY_OK;
  source_counts by_kind[3] = {0}; /* in order, shuffled, tracked */
  for_each_sampler(optimizer, count_source, by_kind);
  /* A tracked sampler is at the step's own batch, whereas a data loader's may be ahead. If there is
   * a shuffled sampler, one in order is taken to be for validation. */
  const source_counts *sources = &by_kind[by_kind[2].all > 0 ? 2 : by_kind[1].all > 0];
  if (sources->all == 0) return HALAY_OK;
  if (sources->empty == sources->all && !has_samples)
    return FAIL(HALAY_ERROR_ORDER,
                "halay_step: the sampler's latest batch is the empty one that ends an epoch, so "
                "there is nothing to train on; when global_count is 0, call halay_sampler_next "
                "again");
  if (sources->with_micro_batches == sources->all && lacks_total)
    return FAIL(
        HALAY_ERROR_ORDER,
        "halay_step: the sampler has a micro_batch_size, so the sum is reproducible only if "
        "each batch begins with halay_set_micro_batches");
  if (sources->unequal == sources->all && !optimizer->batch.has_sample_weight)
    return FAIL(HALAY_ERROR_ORDER,
                "halay_step: the sampler dealt a batch of %" PRId64 " in unequal shares to %d "
                "ranks, so a mean over the ranks would weight its samples unequally; write summed "
                "gradients, and give the share's count to halay_set_sample_weight",
                sources->unequal_batch_size, optimizer->context->topology->size);
  return HALAY_OK;
}
