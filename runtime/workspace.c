#include "runtime/workspace.h"

#include "runtime/gpu/workspace.h"

#include <stdlib.h>

size_t step_tables_bytes(size_t tensors, size_t rules) {
  return sizeof(kernel_scalars) + tensors * sizeof(kernel_update) + rules * sizeof(kernel_rule);
}

void step_tables_place(kernel_tables *tables, void *memory) {
  tables->scalars = memory;
  tables->updates = (kernel_update *)(tables->scalars + 1);
  tables->rules = (kernel_rule *)(tables->updates + tables->tensor_count);
}

halay_status workspace_create(const plan_input *input, workspace *result) {
  workspace made = {.ranks = input->size};
  TRY(plan_build(input, &made.plan));
  size_t tensors = made.plan.tensor_count;
  made.is_active = calloc(tensors + 1, sizeof *made.is_active);
  made.pointers.sources = calloc((size_t)input->size, sizeof(void *));
  made.pointers.destinations = calloc((size_t)input->size, sizeof(void *));
  made.statistics_cuts = calloc((size_t)input->size + 1, sizeof(size_t));
  made.progress = calloc(made.plan.bucket_count + 1, sizeof *made.progress);
  made.rank_tables = calloc((size_t)input->size * RANK_TABLES, sizeof(size_t));
  made.tables =
      (kernel_tables){.blocks = made.plan.blocks,
                      .tensors = made.plan.tensors,
                      .tensor_count = tensors,
                      .norms = calloc(norm_slot_count(&made) + 1, sizeof(kernel_norms)),
                      .statistics = calloc(norm_slot_count(&made) + 1, sizeof(kernel_statistics)),
                      .scalars = calloc(1, step_tables_bytes(tensors, tensors))};
  if (!made.is_active || !made.pointers.sources || !made.pointers.destinations ||
      !made.statistics_cuts || !made.progress || !made.rank_tables || !made.tables.statistics ||
      !made.tables.norms || !made.tables.scalars) {
    workspace_free(&made);
    return OUT_OF_MEMORY("the step's tables");
  }
  step_tables_place(&made.tables, made.tables.scalars);
  for (int rank = 0; rank <= input->size; rank++)
    made.statistics_cuts[rank] =
        made.plan.norm_cuts[rank] / sizeof(kernel_norms) * sizeof(kernel_statistics);
  *result = made;
  return HALAY_OK;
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
