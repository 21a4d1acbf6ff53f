#include "runtime/step/gpu/workspace.h"

#include "collectives/transport/gpu/fixed_order_sum.h"
#include "core/util.h"
#include "runtime/step/batch/gradients.h"

#include <stdlib.h>
#include <string.h>

static halay_status allocate(gpu_workspace *self, size_t bytes, const char *purpose,
                             void *pointer) {
  const allocator *device = &self->gpu->device->base;
  TRY(list_reserve(&self->allocations));
  TRY(device->allocate(device, bytes, purpose, pointer));
  return list_append(&self->allocations, *(void **)pointer);
}

static void append_held_blocks(const halay_optimizer *optimizer, held_run *run,
                               kernel_block *blocks) {
  const plan *planned = &optimizer->layout.plan;
  shard_range held = optimizer->layout.holders.held;
  for (const plan_bucket *one = planned->buckets; one < planned->buckets + planned->bucket_count;
       one++) {
    const section *part = section_at(optimizer, one->section);
    if (part->algorithm != run->algorithm || part->dtype != run->type) continue;
    for (size_t block = one->block_cuts[held.first]; block < one->block_cuts[held.end]; block++)
      blocks[run->end++] = planned->blocks[block];
  }
}

/* The table has all blocks in order, followed by the held runs, which are copies. */
static halay_status upload_blocks(gpu_workspace *self, const halay_optimizer *optimizer,
                                  const plan *planned) {
  const list *algorithms = &optimizer->model.algorithms;
  self->held_run_count = algorithms->count * TRAINED_TYPES;
  self->held_runs = calloc(self->held_run_count, sizeof *self->held_runs);
  if (!self->held_runs) return OUT_OF_MEMORY("the step's tables");
  kernel_block *blocks = malloc((2 * planned->block_count + 1) * sizeof *blocks);
  if (!blocks) return OUT_OF_MEMORY("the step's tables");
  size_t count = planned->block_count;
  memcpy(blocks, planned->blocks, count * sizeof *blocks);
  for (size_t i = 0; i < self->held_run_count; i++) {
    held_run *run = &self->held_runs[i];
    *run = (held_run){algorithms->items[i / TRAINED_TYPES], (halay_dtype)(i % TRAINED_TYPES), count,
                      count};
    append_held_blocks(optimizer, run, blocks);
    count = run->end;
  }
  kernel_block *on_gpu = NULL;
  halay_status status = allocate(self, count * sizeof *blocks, "the step's tables", &on_gpu);
  if (status == HALAY_OK)
    status = gpu_upload(self->gpu, on_gpu, blocks, count * sizeof *blocks, optimizer->stream);
  self->tables.blocks = on_gpu;
  free(blocks);
  return status;
}

static halay_status make_tables(gpu_workspace *self, const plan *planned, stream_handle stream) {
  const gpu_device *device = self->gpu->device;
  static const char purpose[] = "the step's tables";
  size_t count = planned->tensor_count;
  kernel_tensor *tensors = NULL;
  void *step_tables = NULL;
  TRY(allocate(self, count * sizeof *tensors, purpose, &tensors));
  TRY(gpu_upload(self->gpu, tensors, planned->tensors, count * sizeof *tensors, stream));
  TRY(allocate(self, count * sizeof(kernel_sums), purpose, &self->tables.sums));
  TRY(allocate(self, norm_count(planned) * sizeof(kernel_norms), purpose, &self->tables.norms));
  TRY(allocate(self, norm_count(planned) * sizeof(kernel_statistics), purpose,
               &self->tables.statistics));
  TRY(allocate(self, step_tables_bytes(count, count), purpose, &step_tables));
  TRY(allocate(self, BLOCK_LENGTH * sizeof(float), purpose, &self->tables.zeros));
  self->tables.tensors = tensors;
  self->tables.tensor_count = count;
  step_tables_place(&self->tables, step_tables);
  TRY(device->allocate_pinned(device, sizeof *self->pinned, (void **)&self->pinned));
  *self->pinned = (pinned_results){0};
  self->view =
      (device_view){&self->tables, &self->pinned->clip_result, .checksum = &self->pinned->checksum};
  TRY(device->create_event(device, &self->view.checksum_copied));
  return device->create_event(device, &self->view.clip_result_copied);
}

halay_dtype gpu_wire_type(const halay_optimizer *optimizer, const section *part, bool as_float32) {
  /* If NCCL would sum even a 16-bit type, only `compression` permits its rounding. */
  if (optimizer->context->gpu->transport && !optimizer->layout.compression &&
      !gpu_sums_in_fixed_order(optimizer, HALAY_BF16))
    return HALAY_F32;
  return gradients_wire_type(optimizer, part, as_float32);
}

bool gpu_sums_in_fixed_order(const halay_optimizer *optimizer, halay_dtype wire_type) {
  const halay_context *context = optimizer->context;
  return optimizer->layout.reproducible ||
         !uses_nccl_sum(context->gpu->transport, context->topology, wire_type);
}

static halay_status make_area(gpu_workspace *self, size_t packed_bytes, size_t inbox_bytes) {
  const gpu_device *device = self->gpu->device;
  staging_area *area = &self->areas[self->area_count++];
  TRY(device->create_stream(device, &area->stream));
  TRY(device->create_event(device, &area->event));
  TRY(allocate(self, sizeof *area->abort_flag, "staging", &area->abort_flag));
  if (packed_bytes > 0) TRY(allocate(self, packed_bytes, "staging", &area->packed));
  if (inbox_bytes > 0) TRY(allocate(self, inbox_bytes, "incoming gradients", &area->inbox));
  self->view.staging_bytes += packed_bytes + inbox_bytes;
  return HALAY_OK;
}

static halay_status make_buckets(gpu_workspace *self, const halay_optimizer *optimizer,
                                 const plan *planned, size_t first_new_bucket) {
  const gpu_device *device = self->gpu->device;
  self->buckets = calloc(planned->bucket_count + 1, sizeof *self->buckets);
  if (!self->buckets) return OUT_OF_MEMORY("the buckets");
  self->bucket_count = self->first_unawaited_bucket = planned->bucket_count;
  size_t largest = 0;
  bool stages = false;
  bool has_inbox = false;
  for (size_t i = first_new_bucket; i < planned->bucket_count; i++) {
    TRY(device->create_event(device, &self->buckets[i].completed));
    TRY(device->create_event(device, &self->buckets[i].allgathered));
  }
  for (size_t i = 0; i < planned->bucket_count; i++) {
    const section *part = section_at(optimizer, planned->buckets[i].section);
    largest = max_size(largest, planned->buckets[i].cuts[planned->ranks] * sizeof(float));
    stages |= part->may_stage;
    has_inbox |= gpu_sums_in_fixed_order(optimizer, gpu_wire_type(optimizer, part, false));
  }
  while ((stages || has_inbox) && self->area_count < min_size(STAGING_AREAS, planned->bucket_count))
    TRY(make_area(self, stages * largest, has_inbox * largest));
  return allocate(self, sizeof *self->view.abort_flag, "the step's tables", &self->view.abort_flag);
}

halay_status gpu_workspace_create(halay_optimizer *optimizer) {
  gpu_workspace *old = optimizer->work.gpu;
  const plan *planned = &optimizer->layout.plan;
  gpu_workspace *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("the step's tables");
  *made = (gpu_workspace){.gpu = optimizer->context->gpu, .is_provisional = true, .replaces = old};
  optimizer->work.gpu = made;
  TRY(upload_blocks(made, optimizer, planned));
  TRY(make_tables(made, planned, optimizer->stream));
  return made->gpu->transport ? make_buckets(made, optimizer, planned, old ? old->bucket_count : 0)
                              : HALAY_OK;
}

static void free_workspace(gpu_workspace *self) {
  if (!self) return;
  const gpu_device *device = self->gpu->device;
  for (size_t i = 0; i < self->allocations.count; i++)
    device->base.release(&device->base, self->allocations.items[i], 0);
  list_clear(&self->allocations, NULL);
  for (size_t i = 0; i < self->bucket_count; i++) {
    device->destroy_event(device, self->buckets[i].completed);
    device->destroy_event(device, self->buckets[i].allgathered);
  }
  for (size_t i = 0; i < self->area_count; i++) {
    device->destroy_event(device, self->areas[i].event);
    device->destroy_stream(device, self->areas[i].stream);
  }
  device->destroy_event(device, self->view.checksum_copied);
  device->destroy_event(device, self->view.clip_result_copied);
  device->release_pinned(device, self->pinned);
  free(self->held_runs);
  free(self->buckets);
  free(self);
}

/* The earlier commits' buckets keep their events, since new weights may be recorded in them. */
static void take_events(gpu_workspace *self, gpu_workspace *old) {
  for (size_t i = 0; i < old->bucket_count; i++) {
    self->buckets[i].completed = old->buckets[i].completed;
    self->buckets[i].allgathered = old->buckets[i].allgathered;
  }
  old->bucket_count = 0;
}

void gpu_workspace_end_commit(halay_optimizer *optimizer, bool succeeded) {
  gpu_workspace *self = optimizer->work.gpu;
  if (self && self->is_provisional) {
    gpu_workspace *old = self->replaces;
    self->is_provisional = false;
    if (succeeded && old) take_events(self, old);
    free_workspace(succeeded ? old : self);
    if (!succeeded) self = optimizer->work.gpu = old;
  }
  if (self) optimizer->work.device = self->view;
}

void gpu_workspace_release(halay_optimizer *optimizer) { free_workspace(optimizer->work.gpu); }
