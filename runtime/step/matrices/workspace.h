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
  void **values;        /* each matrix's whole direction, in float32 */
  void **scratch;       /* each thread's */
  whole_matrix *active; /* room for the list of those that a step updates */
} matrix_workspace;

whole_matrix whole_matrix_for(const halay_param *param, void *values);

/* Local. Plans all the matrices afresh if the commit adds any, and otherwise gives NULL. The result
 * must go to matrix_workspace_end_commit, after a failure too. */
halay_status matrix_workspace_create(const halay_optimizer *optimizer, matrix_workspace **result);
/* `made` replaces the optimizer's workspace if the commit has succeeded, and is freed if not. */
void matrix_workspace_end_commit(halay_optimizer *optimizer, matrix_workspace *made,
                                 bool succeeded);
void matrix_workspace_free(matrix_workspace *self);
