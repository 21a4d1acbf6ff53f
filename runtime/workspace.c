#include "runtime/workspace.h"

#include <stdlib.h>

halay_status workspace_create(const plan_input *input, workspace *result) {
  workspace made = {0};
  TRY(plan_build(input, &made.plan));
  size_t tensors = made.plan.tensor_count + 1;
  made.rules = calloc(tensors, sizeof *made.rules);
  made.is_active = calloc(tensors, sizeof *made.is_active);
  made.pointers.sources = calloc((size_t)input->size, sizeof(void *));
  made.pointers.destinations = calloc((size_t)input->size, sizeof(void *));
  made.tables = (kernel_tables){.blocks = made.plan.blocks,
                                .tensors = made.plan.tensors,
                                .tensor_count = made.plan.tensor_count,
                                .rules = made.rules,
                                .updates = calloc(tensors, sizeof(kernel_update)),
                                .norms = calloc(made.plan.block_count + 1, sizeof(kernel_norms)),
                                .scalars = calloc(1, sizeof(kernel_scalars))};
  if (!made.rules || !made.is_active || !made.pointers.sources || !made.pointers.destinations ||
      !made.tables.updates || !made.tables.norms || !made.tables.scalars) {
    workspace_free(&made);
    return OUT_OF_MEMORY("the step's tables");
  }
  *result = made;
  return HALAY_OK;
}

void workspace_free(workspace *self) {
  plan_free(&self->plan);
  free(self->rules);
  free(self->is_active);
  free(self->pointers.sources);
  free(self->pointers.destinations);
  free(self->tables.updates);
  free(self->tables.norms);
  free(self->tables.scalars);
  *self = (workspace){0};
}
