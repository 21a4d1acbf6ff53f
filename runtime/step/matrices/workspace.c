#include "runtime/step/matrices/workspace.h"

#include "core/util.h"
#include "kernels/newton_schulz.h"

#include <stdlib.h>

static bool is_orthogonalized(const halay_param *param) {
  return takes_matrices(algorithm_of(param)) && param->length > 0;
}

static halay_status make_plan(matrix_workspace *self, const halay_optimizer *optimizer) {
  int ranks = optimizer->context->topology->size;
  size_t count = 0;
  self->matrices = calloc(optimizer->model.trained.count, sizeof *self->matrices);
  self->cuts = calloc((size_t)ranks + 1, sizeof *self->cuts);
  if (!self->matrices || !self->cuts) return OUT_OF_MEMORY("the plan");
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    if (!is_orthogonalized(param)) continue;
    self->matrices[count++] = (planned_matrix){
        i, .cost = newton_schulz_cost((size_t)param->shape[0], (size_t)param->shape[1])};
  }
  TRY(matrix_plan_make(self->matrices, count, ranks, self->cuts));
  for (int rank = 0; rank < ranks; rank++)
    self->most_on_a_rank = max_size(self->most_on_a_rank, self->cuts[rank + 1] - self->cuts[rank]);
  return HALAY_OK;
}

/* Returns the bytes that this rank needs, and once `memory` exists, sets the pointers into it. */
static size_t lay_out(matrix_workspace *self, const halay_optimizer *optimizer) {
  const size_t *cuts = self->cuts + optimizer->context->topology->rank;
  char *memory = self->memory;
  size_t bytes = 0;
  size_t scratch_bytes = 0;
  for (size_t i = cuts[1] - cuts[0]; i-- > 0;) {
    const halay_param *param = trained_at(optimizer, self->matrices[cuts[0] + i].tensor);
    if (memory) self->values[i] = memory + bytes;
    bytes += round_up(param->length * sizeof(float), MATRIX_ALIGNMENT_BYTES);
    scratch_bytes = max_size(scratch_bytes, newton_schulz_scratch_bytes((size_t)param->shape[0],
                                                                        (size_t)param->shape[1]));
    if (i >= self->backend->threads) continue;
    if (memory) self->scratch[i] = memory + bytes;
    bytes += scratch_bytes;
  }
  return bytes;
}

whole_matrix whole_matrix_for(const halay_param *param, void *values) {
  int rows = (int)param->shape[0];
  int columns = (int)param->shape[1];
  return (whole_matrix){values, rows, columns,
                        algorithm_of(param)->matrix_settings(&param->group->values, rows, columns)};
}

/* cuBLAS loads a kernel at its first use, when a framework may hold all of the GPU's memory. So
 * this rank's matrices, which are still zero, each get one iteration now. */
static halay_status preload_products(matrix_workspace *self, const halay_optimizer *optimizer) {
  const size_t *cuts = self->cuts + optimizer->context->topology->rank;
  size_t count = cuts[1] - cuts[0];
  for (size_t i = 0; i < count; i++) {
    self->active[i] = whole_matrix_for(trained_at(optimizer, self->matrices[cuts[0] + i].tensor),
                                       self->values[i]);
    self->active[i].settings.steps = 1;
  }
  return self->backend->orthogonalize(self->backend, self->active, count, self->scratch,
                                      optimizer->stream);
}

halay_status matrix_workspace_create(const halay_optimizer *optimizer, matrix_workspace **result) {
  bool adds_matrices = false;
  for (size_t i = optimizer->model.committed; i < optimizer->model.params.count; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    adds_matrices |= param->kind != PARAM_VARIABLE && is_orthogonalized(param);
  }
  *result = NULL;
  if (!adds_matrices) return HALAY_OK;
  matrix_workspace *self = *result = calloc(1, sizeof *self);
  if (!self) return OUT_OF_MEMORY("the plan");
  self->device = allocator_of(optimizer);
  TRY(make_plan(self, optimizer));
  TRY(prefix_error("orthogonalizing needs matrix products",
                   optimizer->executor->create_matrix_backend(optimizer->context, &self->backend)));
  self->values = calloc(self->most_on_a_rank + 1, sizeof *self->values);
  self->scratch = calloc(self->backend->threads, sizeof *self->scratch);
  self->active = calloc(self->most_on_a_rank + 1, sizeof *self->active);
  if (!self->values || !self->scratch || !self->active) return OUT_OF_MEMORY("the plan");
  self->bytes = lay_out(self, optimizer);
  TRY(self->device->allocate(self->device, self->bytes, "orthogonalizing", &self->memory));
  lay_out(self, optimizer);
  return optimizer->executor->only_queues ? preload_products(self, optimizer) : HALAY_OK;
}

void matrix_workspace_end_commit(halay_optimizer *optimizer, matrix_workspace *made,
                                 bool succeeded) {
  if (!made) return;
  matrix_workspace_free(succeeded ? optimizer->work.matrices : made);
  if (succeeded) optimizer->work.matrices = made;
}

void matrix_workspace_free(matrix_workspace *self) {
  if (!self) return;
  if (self->backend) self->backend->destroy(self->backend);
  self->device->release(self->device, self->memory, self->bytes);
  free(self->matrices);
  free(self->cuts);
  free(self->values);
  free(self->scratch);
  free(self->active);
  free(self);
}
