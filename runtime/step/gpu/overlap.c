#include "runtime/step/gpu/overlap.h"

#include "collectives/transport/gpu/transport.h"
#include "runtime/step/gpu/bucket.h"
#include "runtime/step/gpu/workspace.h"

#include "runtime/step/overlap.h"

halay_status schedule_note_complete(halay_optimizer *optimizer, size_t bucket) {
  const gpu_device *device = optimizer->context->gpu->device;
  return device->record(device, optimizer->work.on_gpu->buckets[bucket].completed,
                        optimizer->stream);
}

halay_status schedule_reduce(halay_optimizer *optimizer, size_t bucket, bool is_wide) {
  gpu_context *gpu = optimizer->context->gpu;
  const plan_bucket *planned = &optimizer->work.plan.buckets[bucket];
  optimizer->work.progress[bucket].is_summed = true;
  TRY(gpu_switch_transport(gpu, gpu->transport));
  return bucket_reduce(optimizer, bucket,
                       gpu_wire_type(optimizer, section_at(optimizer, planned->section), is_wide));
}

halay_status schedule_finish_reductions(halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  for (size_t index = work->plan.bucket_count; index-- > 0;) {
    work->on_gpu->buckets[index].is_active = is_bucket_active(work, &work->plan.buckets[index]);
    if (!work->on_gpu->buckets[index].is_active) continue;
    TRY(overlap_complete_bucket(optimizer, index));
    if (!work->progress[index].is_summed) TRY(schedule_reduce(optimizer, index, work->is_wide));
  }
  gpu_context *gpu = optimizer->context->gpu;
  for (size_t i = 0; i < work->on_gpu->area_count; i++)
    TRY(gpu_order(gpu, gpu->transport->stream, work->on_gpu->areas[i].stream));
  return HALAY_OK;
}

/* A group of allgathers pays NCCL's latency once, but cannot overlap the forward pass. */
static size_t end_of_group(const halay_optimizer *optimizer, size_t first) {
  size_t end = first + 1;
  if (optimizer->work.overlaps_forward || !bucket_publishes_in_place(optimizer, first)) return end;
  while (end < optimizer->work.plan.bucket_count && end - first < MAX_SPANS &&
         bucket_publishes_in_place(optimizer, end))
    end++;
  return end;
}

halay_status schedule_publish(halay_optimizer *optimizer) {
  gpu_context *gpu = optimizer->context->gpu;
  gpu_workspace *work = optimizer->work.on_gpu;
  for (size_t i = 0; i < work->area_count; i++)
    TRY(gpu_order(gpu, work->areas[i].stream, gpu->transport->stream));
  for (size_t first = 0, end = 0; first < work->bucket_count; first = end) {
    end = end_of_group(optimizer, first);
    TRY(bucket_publish(optimizer, first, end));
  }
  work->first_unawaited_bucket = 0;
  return HALAY_OK;
}

/* Waits for every bucket that starts before `end_block`. */
static halay_status await_blocks(halay_optimizer *optimizer, size_t end_block) {
  gpu_workspace *work = optimizer->work.on_gpu;
  while (schedule_has_unawaited(optimizer) &&
         optimizer->work.plan.buckets[work->first_unawaited_bucket].block_cuts[0] < end_block) {
    const gpu_device *device = work->gpu->device;
    TRY(device->wait(device, optimizer->stream,
                     work->buckets[work->first_unawaited_bucket++].published));
  }
  return HALAY_OK;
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
