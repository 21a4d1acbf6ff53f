#include "runtime/gpu/schedule.h"

#include "collectives/gpu/link.h"
#include "runtime/gpu/bucket.h"
#include "runtime/gpu/workspace.h"
#include "runtime/gradients.h"

/* `wanted` is as for gradients_complete. */
static halay_status start_reduction(halay_optimizer *optimizer, size_t index,
                                    const uint8_t *wanted) {
  gpu *card = optimizer->context->gpu;
  const plan_bucket *bucket = &optimizer->work.plan.buckets[index];
  TRY(gradients_complete(optimizer, bucket->section, bucket->block_cuts[0],
                         bucket->block_cuts[optimizer->context->layout->size], wanted));
  TRY(gpu_order(card, card->link->stream, optimizer->stream));
  return bucket_reduce(optimizer, bucket);
}

/* A tensor without a gradient has nothing to wait for, and from here on cannot get one. */
static void pass_ready_tensors(halay_optimizer *optimizer) {
  const plan *planned = &optimizer->work.plan;
  size_t *first = &optimizer->work.on_gpu->first_ready_block;
  while (*first > 0) {
    size_t tensor = planned->blocks[*first - 1].tensor;
    halay_param *param = trained_at(optimizer, tensor);
    if (param->has_grad && !param->is_ready) return;
    param->is_ready = true;
    *first = planned->tensors[tensor].first_block;
  }
}

halay_status schedule_start_ready(halay_optimizer *optimizer) {
  halay_context *context = optimizer->context;
  gpu_workspace *work = optimizer->work.on_gpu;
  if (!work || !context->gpu->link || !context->gpu->link->only_queues ||
      context->next_to_step != optimizer->number)
    return HALAY_OK;
  pass_ready_tensors(optimizer);
  while (work->first_started_bucket > 0) {
    size_t index = work->first_started_bucket - 1;
    if (optimizer->work.plan.buckets[index].block_cuts[0] < work->first_ready_block) break;
    work->first_started_bucket = index;
    if (!work->buckets[index].was_active) continue;
    TRY(start_reduction(optimizer, index, NULL));
    context->early_buckets++;
  }
  return HALAY_OK;
}

halay_status schedule_finish_reductions(halay_optimizer *optimizer) {
  const workspace *host = &optimizer->work;
  gpu_workspace *work = host->on_gpu;
  for (size_t index = work->first_started_bucket; index-- > 0;)
    if (work->buckets[index].was_active) TRY(start_reduction(optimizer, index, host->is_active));
  for (size_t index = work->bucket_count; index-- > 0;) {
    bool is_active = is_bucket_active(host, &host->plan.buckets[index]);
    if (is_active && !work->buckets[index].was_active)
      TRY(start_reduction(optimizer, index, host->is_active));
    work->buckets[index].was_active = is_active;
  }
  work->first_started_bucket = work->bucket_count;
  work->first_ready_block = host->plan.block_count;
  optimizer->context->early_buckets = 0;
  return HALAY_OK;
}

halay_status schedule_publish(halay_optimizer *optimizer) {
  const gpu *card = optimizer->context->gpu;
  gpu_workspace *work = optimizer->work.on_gpu;
  for (size_t index = 0; index < work->bucket_count; index++) {
    if (work->buckets[index].was_active)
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
