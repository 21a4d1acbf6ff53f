#include "runtime/cpu/pipeline.h"

#include "runtime/launch.h"

typedef struct bucket_run {
  const plan_bucket *planned;
  const section *section;
  transfer transfer;
} bucket_run;

/* Buckets change state in order, so three counts tell the state of each. */
typedef struct pipeline {
  halay_optimizer *optimizer;
  pass pass;
  size_t next_bucket;
  size_t opened, closed, done;
  bucket_run slots[TRANSFER_SLOTS];
} pipeline;

static const set_layout *layout_of(const pipeline *self) {
  return self->optimizer->context->layout;
}

static kernel_job job_for(const pipeline *self, const bucket_run *run, kernel_op op,
                          int first_owner, int end_owner) {
  const size_t *cuts = run->planned->block_cuts;
  kernel_job job = blocks_job(self->optimizer, op, cuts[first_owner], cuts[end_owner]);
  job.origin = job.tables->blocks[job.first_block].flat;
  return job;
}

/* Copies the other ranks' shards between adopted tensors and their place in staging. */
static halay_status copy_staged(const pipeline *self, const bucket_run *run, kernel_op op,
                                const place *where) {
  const int owners[2][2] = {{0, layout_of(self)->rank},
                            {layout_of(self)->rank + 1, layout_of(self)->size}};
  for (int side = 0; side < 2; side++) {
    kernel_job job = job_for(self, run, op, owners[side][0], owners[side][1]);
    if (job.first_block == job.end_block) continue;
    void *staged = where->region->memory + where->offset + run->transfer.cuts[owners[side][0]];
    if (op == KERNEL_PACK) {
      job.destinations = &staged;
      job.destination_count = 1;
    } else {
      job.sources = (const void *const *)&staged;
    }
    TRY(launch(self->optimizer, &job));
  }
  return HALAY_OK;
}

/* LAMB can finish a tensor in its first pass only if the weights need no unpacking later. */
static bool may_finish(const pipeline *self, const bucket_run *run) {
  return self->pass.op == KERNEL_LAMB_MOMENTS && !run->section->is_adopted;
}

static void choose_places(const pipeline *self, bucket_run *run) {
  const section *part = run->section;
  size_t offset = run->planned->flat * sizeof(float);
  place weights = {&part->memory, offset};
  place grads = {&part->memory, part->grad_offset + offset};
  if (part->is_adopted)
    weights = grads = (place){&part->transport->staging,
                              (size_t)run->transfer.slot * part->transport->staging_bytes};
  if (self->pass.gathers) run->transfer.gather = grads;
  if (self->pass.publishes == PUBLISH_GRADIENTS) run->transfer.publish = grads;
  /* Over messages, weights that were finished early travel with the rest in the last pass. */
  if (self->pass.publishes == PUBLISH_WEIGHTS ||
      (may_finish(self, run) && part->transport->is_direct))
    run->transfer.publish = weights;
}

static halay_status open_bucket(pipeline *self, const plan_bucket *planned) {
  int slot = (int)(self->opened++ % TRANSFER_SLOTS);
  const section *part = section_at(self->optimizer, planned->section);
  bucket_run *run = &self->slots[slot];
  *run = (bucket_run){
      .planned = planned,
      .section = part,
      .transfer = {.cuts = planned->byte_cuts, .staged = part->is_adopted, .slot = slot}};
  choose_places(self, run);
  if (part->is_adopted && self->pass.gathers)
    TRY(copy_staged(self, run, KERNEL_PACK, &run->transfer.gather));
  return part->transport->open(part->transport, &run->transfer);
}

static halay_status compute_and_close(pipeline *self, bucket_run *run) {
  transport *carrier = run->section->transport;
  shard_pointers *pointers = &self->optimizer->work.pointers;
  pointers->source_count = pointers->destination_count = 0;
  carrier->locate(carrier, &run->transfer, pointers);

  int me = layout_of(self)->rank;
  kernel_job job = job_for(self, run, self->pass.op, me, me + 1);
  if (self->pass.gathers) {
    job.sources = pointers->sources;
    job.source_count = pointers->source_count;
  }
  job.destinations = pointers->destinations;
  job.destination_count = pointers->destination_count;
  job.may_finish = may_finish(self, run);
  job.streaming = self->pass.publishes != PUBLISH_GRADIENTS && !run->section->is_adopted;
  TRY(launch(self->optimizer, &job));
  self->closed++;
  return carrier->close(carrier, &run->transfer);
}

static halay_status finish_bucket(pipeline *self, bucket_run *run) {
  self->done++;
  if (!run->section->is_adopted || self->pass.publishes == PUBLISH_NOTHING) return HALAY_OK;
  kernel_op unpack = self->pass.publishes == PUBLISH_WEIGHTS ? KERNEL_UNPACK_WEIGHTS : KERNEL_SUM;
  return copy_staged(self, run, unpack, &run->transfer.publish);
}

/* Every rank passes over the same buckets: those whose tensors are all frozen. */
static const plan_bucket *next_active_bucket(pipeline *self) {
  const workspace *work = &self->optimizer->work;
  while (self->next_bucket < work->plan.bucket_count) {
    const plan_bucket *bucket = &work->plan.buckets[self->next_bucket++];
    if (is_bucket_active(work, bucket)) return bucket;
  }
  return NULL;
}

/* Makes one change of state, if any can be made without waiting. Otherwise `pending` becomes the
 * rank that is awaited, or stays -1 because the pass is over. */
static halay_status advance(pipeline *self, bool *moved, int *pending) {
  *moved = true;
  const plan_bucket *next = NULL;
  if (self->opened - self->done < TRANSFER_SLOTS) next = next_active_bucket(self);
  if (next) return open_bucket(self, next);
  if (self->done < self->closed) {
    bucket_run *run = &self->slots[self->done % TRANSFER_SLOTS];
    TRY(run->section->transport->test(run->section->transport, &run->transfer, pending));
    if (*pending < 0) return finish_bucket(self, run);
  }
  if (self->closed < self->opened) {
    bucket_run *run = &self->slots[self->closed % TRANSFER_SLOTS];
    TRY(run->section->transport->test(run->section->transport, &run->transfer, pending));
    if (*pending < 0) return compute_and_close(self, run);
  }
  *moved = false;
  return HALAY_OK;
}

halay_status pipeline_run(halay_optimizer *optimizer, pass what) {
  pipeline self = {.optimizer = optimizer, .pass = what};
  for (wait_clock clock = {0};;) {
    bool moved = false;
    int pending = -1;
    TRY(advance(&self, &moved, &pending));
    if (moved)
      clock = (wait_clock){0};
    else if (pending >= 0)
      TRY(set_idle(optimizer->context->set, &clock, pending));
    else
      return HALAY_OK;
  }
}
