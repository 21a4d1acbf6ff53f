#include "runtime/gpu/workspace.h"

#include "core/util.h"

#include <stdlib.h>

static halay_status allocate(gpu_workspace *self, size_t bytes, const char *purpose,
                             void *pointer) {
  const device *card = &self->owner->device->base;
  TRY(list_reserve(&self->allocations));
  TRY(card->allocate(card, bytes, purpose, pointer));
  return list_append(&self->allocations, *(void **)pointer);
}

static halay_status upload_blocks(gpu_workspace *self, const plan *planned, bool holds_all,
                                  stream_handle stream) {
  int rank = set_layout_of(self->owner->set)->rank;
  self->first_held = holds_all ? 0 : planned->block_count;
  self->end_held = planned->block_count;
  for (size_t i = 0; i < planned->bucket_count && !holds_all; i++)
    self->end_held +=
        planned->buckets[i].block_cuts[rank + 1] - planned->buckets[i].block_cuts[rank];

  kernel_block *blocks = NULL;
  TRY(allocate(self, self->end_held * sizeof *blocks, "the step's tables", &blocks));
  self->tables.blocks = blocks;
  TRY(gpu_upload(self->owner, blocks, planned->blocks, planned->block_count * sizeof *blocks,
                 stream));
  blocks += planned->block_count;
  for (size_t i = 0; i < planned->bucket_count && !holds_all; i++) {
    const size_t *cuts = planned->buckets[i].block_cuts;
    size_t count = cuts[rank + 1] - cuts[rank];
    TRY(gpu_upload(self->owner, blocks, planned->blocks + cuts[rank], count * sizeof *blocks,
                   stream));
    blocks += count;
  }
  return HALAY_OK;
}

static halay_status make_tables(gpu_workspace *self, const plan *planned, stream_handle stream) {
  static const char purpose[] = "the step's tables";
  size_t count = planned->tensor_count;
  kernel_tensor *tensors = NULL;
  void *step_tables = NULL;
  TRY(allocate(self, count * sizeof *tensors, purpose, &tensors));
  TRY(gpu_upload(self->owner, tensors, planned->tensors, count * sizeof *tensors, stream));
  TRY(allocate(self, count * sizeof(kernel_sums), purpose, &self->tables.sums));
  TRY(allocate(self, planned->norm_cuts[set_layout_of(self->owner->set)->size], purpose,
               &self->tables.norms));
  TRY(allocate(self, step_tables_bytes(count, count), purpose, &step_tables));
  self->tables.tensors = tensors;
  self->tables.tensor_count = count;
  step_tables_place(&self->tables, step_tables);
  return HALAY_OK;
}

static halay_status make_buckets(gpu_workspace *self, const plan *planned, gpu_needs needs) {
  const gpu_device *card = self->owner->device;
  self->buckets = calloc(planned->bucket_count + 1, sizeof *self->buckets);
  self->parcels = calloc((size_t)set_layout_of(self->owner->set)->size, sizeof *self->parcels);
  if (!self->buckets || !self->parcels) return OUT_OF_MEMORY("the buckets");
  self->bucket_count = self->first_unawaited_bucket = planned->bucket_count;
  TRY(card->allocate_pinned(card, sizeof *self->checksum, (void **)&self->checksum));
  TRY(card->create_event(card, &self->checksum_copied));
  size_t largest = 0;
  for (size_t i = 0; i < planned->bucket_count; i++) {
    TRY(card->create_event(card, &self->buckets[i].completed));
    TRY(card->create_event(card, &self->buckets[i].published));
    largest =
        max_size(largest, planned->buckets[i].byte_cuts[set_layout_of(self->owner->set)->size]);
  }
  if (needs.has_adopted_tensors) TRY(allocate(self, largest, "staging", &self->staging));
  if (needs.sums_in_fixed_order) TRY(allocate(self, largest, "incoming gradients", &self->inbox));
  self->staging_bytes = largest * (needs.has_adopted_tensors + needs.sums_in_fixed_order);
  return HALAY_OK;
}

halay_status gpu_workspace_create(workspace *work, gpu *owner, gpu_needs needs,
                                  stream_handle stream) {
  gpu_workspace *made = work->on_gpu = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("the step's tables");
  made->owner = owner;
  TRY(upload_blocks(made, &work->plan, needs.holds_all_blocks, stream));
  TRY(make_tables(made, &work->plan, stream));
  return owner->link ? make_buckets(made, &work->plan, needs) : HALAY_OK;
}

void gpu_workspace_free(gpu_workspace *self) {
  if (!self) return;
  const gpu_device *card = self->owner->device;
  for (size_t i = 0; i < self->allocations.count; i++)
    card->base.release(&card->base, self->allocations.items[i], 0);
  list_clear(&self->allocations, NULL);
  for (size_t i = 0; i < self->bucket_count; i++) {
    card->destroy_event(card, self->buckets[i].completed);
    card->destroy_event(card, self->buckets[i].published);
  }
  card->destroy_event(card, self->checksum_copied);
  card->release_pinned(card, self->checksum);
  free(self->parcels);
  free(self->buckets);
  free(self);
}
