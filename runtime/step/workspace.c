#include "runtime/step/workspace.h"

#include "core/util.h"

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

static halay_status make_rank_tables(workspace *self, size_t ranks) {
  TRY(grow_table(&self->pointers.sources, 0, ranks, sizeof(void *)));
  TRY(grow_table(&self->pointers.destinations, 0, ranks, sizeof(void *)));
  TRY(grow_table(&self->cuts, 0, ranks + 1, sizeof(size_t)));
  TRY(grow_table(&self->sendrecvs, 0, ranks, sizeof(sendrecv)));
  TRY(grow_table(&self->next_blocks, 0, ranks, sizeof(size_t)));
  for (size_t i = 0; i < MAX_IN_FLIGHT; i++) {
    size_t *all = NULL;
    TRY(grow_table(&all, 0, 6 * ranks, sizeof *all));
    self->slices[i] = (slice_lists){all, all + ranks, all + 2 * ranks, all + 4 * ranks};
  }
  return grow_table(&self->tables.scalars, 0, step_tables_bytes(0, 0), 1);
}

halay_status workspace_extend(workspace *self, const plan *before, const plan *planned) {
  size_t tensors = before->tensor_count;
  if (!before->ranks) TRY(make_rank_tables(self, (size_t)planned->ranks));
  size_t blocks =
      max_size(self->block_capacity, max_size(planned->block_count, norm_count(planned)));
  TRY(grow_table(&self->tables.norms, self->block_capacity, blocks, sizeof(kernel_norms)));
  TRY(grow_table(&self->tables.statistics, self->block_capacity, blocks,
                 sizeof(kernel_statistics)));
  self->block_capacity = blocks;
  TRY(grow_table(&self->is_active, tensors, planned->tensor_count, sizeof *self->is_active));
  TRY(grow_table(&self->progress, before->bucket_count, planned->bucket_count,
                 sizeof *self->progress));
  return grow_table(&self->tables.scalars, step_tables_bytes(tensors, tensors),
                    step_tables_bytes(planned->tensor_count, planned->tensor_count), 1);
}

void workspace_end_commit(workspace *self, const plan *planned, bool succeeded) {
  if (!planned->ranks) {
    workspace_free(self);
    return;
  }
  if (succeeded) self->has_checksum = self->has_norm_indices = false;
  static const float zeros[BLOCK_LENGTH];
  self->tables.zeros = zeros;
  self->tables.blocks = planned->blocks;
  self->tables.tensors = planned->tensors;
  self->tables.tensor_count = planned->tensor_count;
  step_tables_place(&self->tables, self->tables.scalars);
  self->device = (device_view){&self->tables, self->tables.scalars,
                               .checksum = &self->tables.scalars->checksum};
}

void workspace_assign_norm_indices(workspace *self, plan *planned) {
  if (self->has_norm_indices) return;
  self->has_norm_indices = true;
  plan_assign_norm_indices(planned);
  memset(self->tables.norms, 0, norm_count(planned) * sizeof(kernel_norms));
  memset(self->tables.statistics, 0, norm_count(planned) * sizeof(kernel_statistics));
}

void workspace_free(workspace *self) {
  free(self->is_active);
  free(self->pointers.sources);
  free(self->pointers.destinations);
  free(self->cuts);
  free(self->sendrecvs);
  free(self->progress);
  free(self->next_blocks);
  for (size_t i = 0; i < MAX_IN_FLIGHT; i++) free(self->slices[i].first_blocks);
  free(self->tables.statistics);
  free(self->tables.norms);
  free(self->tables.scalars);
  *self = (workspace){.gpu = self->gpu};
}

bool is_bucket_active(const workspace *self, const plan *planned, size_t bucket) {
  const size_t *cuts = planned->buckets[bucket].block_cuts;
  for (size_t block = cuts[0]; block < cuts[planned->ranks]; block++)
    if (self->is_active[planned->blocks[block].tensor]) return true;
  return false;
}
