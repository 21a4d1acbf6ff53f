#include "runtime/gpu/schedule.h"

#include "collectives/gpu/link.h"
#include "core/dtype.h"
#include "core/util.h"
#include "runtime/gpu/bucket.h"
#include "runtime/gpu/workspace.h"
#include "runtime/gradients.h"

#include <stdio.h>

/* `wanted` is as for gradients_complete. */
static halay_status complete_gradients(halay_optimizer *optimizer, size_t index,
                                       const uint8_t *wanted) {
  const gpu_device *card = optimizer->context->gpu->device;
  const plan_bucket *planned = &optimizer->work.plan.buckets[index];
  gpu_bucket *bucket = &optimizer->work.on_gpu->buckets[index];
  bucket->optimizer = optimizer;
  bucket->is_complete = true;
  TRY(gradients_complete(optimizer, planned->section, planned->block_cuts[0],
                         planned->block_cuts[optimizer->work.ranks], wanted));
  return card->record(card, bucket->completed, optimizer->stream);
}

/* As a task this runs on any thread, so it reads nothing that changes before the step. */
static halay_status reduce(void *argument) {
  gpu_bucket *bucket = argument;
  halay_optimizer *optimizer = bucket->optimizer;
  gpu *card = optimizer->context->gpu;
  bucket->is_reduced = true;
  TRY(gpu_turn_to(card, card->link));
  TRY(card->device->wait(card->device, card->link->stream, bucket->completed));
  return bucket_reduce(optimizer,
                       &optimizer->work.plan.buckets[bucket - optimizer->work.on_gpu->buckets],
                       bucket->wire_type);
}

static halay_dtype choose_wire_type(halay_optimizer *optimizer, size_t index, bool is_wide) {
  const section *part = section_at(optimizer, optimizer->work.plan.buckets[index].section);
  return optimizer->work.on_gpu->buckets[index].wire_type =
             gradients_wire_type(optimizer, part, is_wide);
}

static halay_status ask_to_reduce(halay_optimizer *optimizer, size_t index) {
  engine *owner = optimizer->context->engine;
  char name[80];
  halay_handle *task = NULL;
  /* Ranks that would send different types ask for different names, and leave it to the step. */
  snprintf(name, sizeof name, "bucket %zu of optimizer %u as %s", index, optimizer->number,
           dtype_name(choose_wire_type(optimizer, index, optimizer->micro_batches > 0)));
  TRY(complete_gradients(optimizer, index, NULL));
  TRY(handle_create(name, 1, 0, &task));
  task->specs[0].kind = OP_TASK;
  task->team = owner->everyone;
  task->task = reduce;
  task->user = &optimizer->work.on_gpu->buckets[index];
  halay_status status = engine_submit(owner, task, false);
  if (status == HALAY_OK) engine_poll(owner, task);
  handle_release(task);
  return status;
}

halay_status schedule_note_ready(halay_optimizer *optimizer, size_t tensor) {
  const workspace *work = &optimizer->work;
  const kernel_tensor *planned = &work->plan.tensors[tensor];
  const halay_param *param = trained_at(optimizer, tensor);
  const gpu *card = optimizer->context->gpu;
  if (!card || !card->link || !card->link->only_queues || planned->block_count == 0)
    return HALAY_OK;
  size_t first = planned->first_block;
  size_t end = first + planned->block_count;
  for (size_t index = bucket_of(work, end - 1) + 1, lowest = bucket_of(work, first);
       index-- > lowest;) {
    const size_t *cuts = work->plan.buckets[index].block_cuts;
    gpu_bucket *bucket = &work->on_gpu->buckets[index];
    bucket->ready_blocks += min_size(end, cuts[work->ranks]) - max_size(first, cuts[0]);
    bucket->has_gradient |= param->has_grad || param->is_accumulated;
    if (bucket->has_gradient && bucket->ready_blocks == cuts[work->ranks] - cuts[0])
      TRY(ask_to_reduce(optimizer, index));
  }
  return HALAY_OK;
}

halay_status schedule_finish_reductions(halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  for (size_t index = work->plan.bucket_count; index-- > 0;) {
    gpu_bucket *bucket = &work->on_gpu->buckets[index];
    bool is_active = is_bucket_active(work, &work->plan.buckets[index]);
    if (is_active && !bucket->is_complete)
      TRY(complete_gradients(optimizer, index, work->is_active));
    if (is_active && !bucket->is_reduced) {
      choose_wire_type(optimizer, index, work->is_wide);
      TRY(reduce(bucket));
    }
    *bucket = (gpu_bucket){
        .completed = bucket->completed, .published = bucket->published, .is_active = is_active};
  }
  return HALAY_OK;
}

halay_status schedule_publish(halay_optimizer *optimizer) {
  const gpu *card = optimizer->context->gpu;
  gpu_workspace *work = optimizer->work.on_gpu;
  for (size_t index = 0; index < work->bucket_count; index++) {
    if (work->buckets[index].is_active)
      TRY(bucket_publish(optimizer, &optimizer->work.plan.buckets[index]));
    TRY(card->device->record(card->device, work->buckets[index].published, card->link->stream));
  }
  work->first_unawaited_bucket = 0;
  return HALAY_OK;
}

/* Waits for every bucket that starts before `end_block`. */
static halay_status await_blocks(halay_optimizer *optimizer, size_t end_block) {
  gpu_workspace *work = optimizer->work.on_gpu;
  if (!work) return HALAY_OK;
  size_t end = work->first_unawaited_bucket;
  while (end < work->bucket_count && optimizer->work.plan.buckets[end].block_cuts[0] < end_block)
    end++;
  if (end == work->first_unawaited_bucket) return HALAY_OK;
  work->first_unawaited_bucket = end;
  const gpu_device *card = work->owner->device;
  return card->wait(card, optimizer->stream, work->buckets[end - 1].published);
}

halay_status schedule_await_tensor(halay_optimizer *optimizer, size_t tensor) {
  const kernel_tensor *planned = &optimizer->work.plan.tensors[tensor];
  return await_blocks(optimizer, planned->first_block + planned->block_count);
}

halay_status schedule_await_all(halay_optimizer *optimizer) {
  return await_blocks(optimizer, SIZE_MAX);
}

bool schedule_has_unawaited(const halay_optimizer *optimizer) {
  const gpu_workspace *work = optimizer->work.on_gpu;
  return work && work->first_unawaited_bucket < work->bucket_count;
}
