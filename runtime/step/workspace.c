#include "runtime/step/workspace.h"

#include "core/util.h"
#include "runtime/step/gpu/workspace.h"

#include <stdlib.h>
#include <string.h>

size_t step_tables_bytes(size_t tensors, size_t coefficients) {
  return sizeof(kernel_scalars) + tensors * sizeof(kernel_update) +
         coefficients * sizeof(kernel_coefficients);
}

void step_tables_place(kernel_tables *tables, void *memory) {
  tables->scalars = memory;
  tables->updates = (kernel_update *)(tables->scalars + 1);
  tables->coefficients = (kernel_coefficients *)(tables->updates + tables->tensor_count);
}

static halay_status make_rank_tables(workspace *self, int ranks) {
  self->ranks = ranks;
  TRY(grow_table(&self->pointers.sources, 0, (size_t)ranks, sizeof(void *)));
  TRY(grow_table(&self->pointers.destinations, 0, (size_t)ranks, sizeof(void *)));
  TRY(grow_table(&self->statistics_cuts, 0, (size_t)ranks + 1, sizeof(size_t)));
  TRY(grow_table(&self->rank_tables, 0, (size_t)ranks * RANK_TABLES, sizeof(size_t)));
  return grow_table(&self->tables.scalars, 0, step_tables_bytes(0, 0), 1);
}

static void point_at_tables(workspace *self) {
  self->tables.blocks = self->plan.blocks;
  self->tables.tensors = self->plan.tensors;
  self->tables.tensor_count = self->plan.tensor_count;
  step_tables_place(&self->tables, self->tables.scalars);
}

halay_status workspace_extend(workspace *self, const plan_input *input) {
  plan *planned = &self->plan;
  size_t tensors = planned->tensor_count;
  size_t buckets = planned->bucket_count;
  size_t slots = self->ranks ? max_size(planned->block_count, norm_slot_count(self)) : 0;
  if (!self->ranks) TRY(make_rank_tables(self, input->size));
  self->has_norm_slots = false;
  TRY(plan_extend(planned, input));
  /* Only equal shards have more slots than blocks. */
  if (input->equal_shards) plan_number_norms(planned);
  size_t new_slots = max_size(planned->block_count, norm_slot_count(self));
  TRY(grow_table(&self->tables.norms, slots, new_slots, sizeof(kernel_norms)));
  TRY(grow_table(&self->tables.statistics, slots, new_slots, sizeof(kernel_statistics)));
  TRY(grow_table(&self->is_active, tensors, planned->tensor_count, sizeof *self->is_active));
  TRY(grow_table(&self->progress, buckets, planned->bucket_count, sizeof *self->progress));
  TRY(grow_table(&self->tables.scalars, step_tables_bytes(tensors, tensors),
                 step_tables_bytes(planned->tensor_count, planned->tensor_count), 1));
  point_at_tables(self);
  return HALAY_OK;
}

void workspace_truncate(workspace *self, const workspace *before) {
  if (self->on_gpu != before->on_gpu) gpu_workspace_free(self->on_gpu);
  self->on_gpu = before->on_gpu;
  if (!before->ranks) {
    workspace_free(self);
    return;
  }
  plan_truncate(&self->plan, &before->plan);
  plan_number_norms(&self->plan);
  self->has_norm_slots = before->has_norm_slots;
  point_at_tables(self);
}

void workspace_number_norms(workspace *self) {
  if (self->has_norm_slots) return;
  self->has_norm_slots = true;
  plan_number_norms(&self->plan);
  memset(self->tables.norms, 0, norm_slot_count(self) * sizeof(kernel_norms));
  memset(self->tables.statistics, 0, norm_slot_count(self) * sizeof(kernel_statistics));
  for (int rank = 0; rank <= self->ranks; rank++)
    self->statistics_cuts[rank] =
        self->plan.norm_cuts[rank] / sizeof(kernel_norms) * sizeof(kernel_statistics);
}

void workspace_free(workspace *self) {
  gpu_workspace_free(self->on_gpu);
  plan_free(&self->plan);
  free(self->is_active);
  free(self->pointers.sources);
  free(self->pointers.destinations);
  free(self->statistics_cuts);
  free(self->progress);
  free(self->rank_tables);
  free(self->tables.statistics);
  free(self->tables.norms);
  free(self->tables.scalars);
  *self = (workspace){0};
}

bool is_bucket_active(const workspace *self, const plan_bucket *bucket) {
  for (size_t block = bucket->block_cuts[0]; block < bucket->block_cuts[self->ranks]; block++)
    if (self->is_active[self->plan.blocks[block].tensor]) return true;
  return false;
}

size_t bucket_of(const workspace *self, size_t block) {
  size_t low = 0;
  for (size_t high = self->plan.bucket_count; low < high;) {
    size_t middle = (low + high) / 2;
    if (self->plan.buckets[middle].block_cuts[self->ranks] <= block)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

size_t norm_slot_count(const workspace *self) {
  return self->plan.norm_cuts[self->ranks] / sizeof(kernel_norms);
}
