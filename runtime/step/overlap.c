#include "runtime/step/overlap.h"

#include "collectives/transport/gpu/transport.h"
#include "core/util.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/step/cpu/pipeline.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/gradients.h"
#include "runtime/step/loss_scale.h"

#include <stdio.h>
#include <string.h>

/* `wanted` is as for gradients_complete. */
static halay_status complete(halay_optimizer *optimizer, size_t index, const uint8_t *wanted) {
  const plan_bucket *planned = &optimizer->work.plan.buckets[index];
  optimizer->work.progress[index].is_complete = true;
  TRY(gradients_complete(optimizer, planned->section, planned->block_cuts[0],
                         planned->block_cuts[optimizer->work.ranks], wanted));
  return optimizer->context->gpu ? schedule_note_complete(optimizer, index) : HALAY_OK;
}

halay_status overlap_complete_bucket(halay_optimizer *optimizer, size_t bucket) {
  return optimizer->work.progress[bucket].is_complete
             ? HALAY_OK
             : complete(optimizer, bucket, optimizer->work.is_active);
}

void overlap_reset(halay_optimizer *optimizer) {
  memset(optimizer->work.progress, 0, optimizer->work.plan.bucket_count * sizeof(bucket_progress));
}

/* This runs on any thread, so it reads nothing that changes before the step. A CPU's buckets are
 * small, and wait for each other, to keep the link full. */
static halay_status reduce(void *argument, bool is_last) {
  bucket_progress *bucket = argument;
  halay_optimizer *optimizer = bucket->optimizer;
  if (optimizer->context->gpu)
    return schedule_reduce(optimizer, (size_t)(bucket - optimizer->work.progress), bucket->is_wide);
  bucket->is_due = true;
  if (!is_last) return HALAY_OK;
  return pipeline_run(
      optimizer,
      (pass){KERNEL_SUM, optimizer->replicated ? PUBLISH_SUMS : PUBLISH_NOTHING, .is_early = true});
}

static halay_status ask_to_reduce(halay_optimizer *optimizer, size_t index) {
  op_engine *engine = optimizer->context->engine;
  bucket_progress *bucket = &optimizer->work.progress[index];
  char name[80];
  halay_handle *task = NULL;
  bucket->optimizer = optimizer;
  bucket->is_wide =
      optimizer->micro_batches > 0 &&
      section_at(optimizer, optimizer->work.plan.buckets[index].section)->dtype != HALAY_F32;
  /* Ranks that would send different types ask for different names, and leave it to the step. */
  snprintf(name, sizeof name, "bucket %zu of optimizer %u%s", index, optimizer->number,
           bucket->is_wide ? ", accumulated" : "");
  TRY(complete(optimizer, index, NULL));
  TRY(handle_create(name, 1, 0, &task));
  task->specs[0].kind = OP_TASK;
  task->process_set = engine->global_set;
  task->task = reduce;
  task->family = optimizer;
  task->user = bucket;
  halay_status status = engine_submit(engine, task, false);
  if (status == HALAY_OK) engine_poll(engine, task);
  handle_release(task);
  return status;
}

/* Within a host's shared memory, an early sum would only be one more pass for the same cores. */
static bool gains_from_starting_early(const halay_optimizer *optimizer, const section *part) {
  const halay_context *context = optimizer->context;
  if (context->gpu) return context->gpu->transport && context->gpu->transport->only_queues;
  return context->topology->size > 1 && !part->transport->is_direct &&
         context->engine->may_have_thread;
}

halay_status overlap_note_ready(halay_optimizer *optimizer, size_t tensor) {
  const workspace *work = &optimizer->work;
  const kernel_tensor *planned = &work->plan.tensors[tensor];
  const halay_param *param = trained_at(optimizer, tensor);
  if (planned->block_count == 0 ||
      !gains_from_starting_early(optimizer, section_at(optimizer, param->section)))
    return HALAY_OK;
  /* The sum would overwrite what the step must first look at. */
  if (feeds_read_gradients(optimizer) || loss_scale_nears_last_chance(optimizer)) return HALAY_OK;
  size_t first = planned->first_block;
  size_t end = first + planned->block_count;
  for (size_t index = bucket_of(work, end - 1) + 1, lowest = bucket_of(work, first);
       index-- > lowest;) {
    const size_t *cuts = work->plan.buckets[index].block_cuts;
    bucket_progress *bucket = &work->progress[index];
    bucket->ready_blocks += min_size(end, cuts[work->ranks]) - max_size(first, cuts[0]);
    bucket->has_gradient |= param->has_grad || param->is_accumulated;
    if (bucket->has_gradient && bucket->ready_blocks == cuts[work->ranks] - cuts[0])
      TRY(ask_to_reduce(optimizer, index));
  }
  return HALAY_OK;
}
