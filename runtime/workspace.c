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
  made.tables = (kernel_tables){.blocks = made.plan.blocks,
                                .tensors = made.plan.tensors,
                                .tensor_count = tensors,
                                .norms = calloc(made.plan.block_count + 1, sizeof(kernel_norms)),
                                .scalars = calloc(1, step_tables_bytes(tensors, tensors))};
  if (!made.is_active || !made.pointers.sources || !made.pointers.destinations ||
      !made.tables.norms || !made.tables.scalars) {
    workspace_free(&made);
    return OUT_OF_MEMORY("the step's tables");
  }
  step_tables_place(&made.tables, made.tables.scalars);
  *result = made;
  return HALAY_OK;
}

void workspace_free(workspace *self) {
  gpu_workspace_free(self->on_gpu);
  plan_free(&self->plan);
  free(self->is_active);
  free(self->pointers.sources);
  free(self->pointers.destinations);
  free(self->tables.norms);
  free(self->tables.scalars);
  *self = (workspace){0};
}

bool is_bucket_active(const workspace *self, const plan_bucket *bucket) {
  for (size_t block = bucket->block_cuts[0]; block < bucket->block_cuts[self->ranks]; block++)
    if (self->is_active[self->plan.blocks[block].tensor]) return true;
  return false;
}
