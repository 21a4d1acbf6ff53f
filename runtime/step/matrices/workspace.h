/* What the matrix phase needs, made at a commit. */
#pragma once

#include "runtime/optimizer.h"
#include "runtime/sharding/matrix_plan.h"

typedef struct matrix_workspace {
  planned_matrix *matrices; /* those of all ranks, as matrix_plan_make leaves them */
  size_t *cuts;
  size_t most_on_a_rank;

  /* The rest is for the matrices that are assigned to this rank. */
  matrix_backend *backend;
  const allocator *device;
  void *memory; /* has the values and the scratch */
  size_t bytes;
  void **values;    /* each matrix's whole direction, in float32 */
  void **scratch;   /* each worker's */
  matrix_job *jobs; /* room for a step's list */
} matrix_workspace;

matrix_job matrix_job_for(const halay_param *param, void *values);

/* Local. Plans all the matrices afresh if the commit adds any, and otherwise gives NULL. The caller
 * frees the result, after a failure too. */
halay_status matrix_workspace_create(const halay_optimizer *optimizer, matrix_workspace **result);
/* Takes that result. It replaces the optimizer's earlier one if the commit has succeeded. */
void matrix_workspace_end_commit(halay_optimizer *optimizer, matrix_workspace *made,
                                 bool succeeded);
void matrix_workspace_free(matrix_workspace *self);
