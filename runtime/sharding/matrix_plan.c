#include "runtime/sharding/matrix_plan.h"

#include <stdlib.h>

static int compare_matrices(const void *left, const void *right) {
  const planned_matrix *a = left;
  const planned_matrix *b = right;
  if (a->rank != b->rank) return a->rank - b->rank;
  if (a->cost != b->cost) return a->cost > b->cost ? -1 : 1;
  return (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

/* The costliest matrix that is left goes to the rank with the least work (Graham, 1969). */
halay_status matrix_plan_make(planned_matrix *matrices, size_t count, int ranks, size_t *cuts) {
  double *loads = calloc((size_t)ranks, sizeof *loads);
  if (!loads) return OUT_OF_MEMORY("the plan");
  for (size_t i = 0; i < count; i++) matrices[i].rank = 0;
  qsort(matrices, count, sizeof *matrices, compare_matrices);
  for (planned_matrix *one = matrices; one < matrices + count; one++) {
    for (int rank = 1; rank < ranks; rank++)
      if (loads[rank] < loads[one->rank]) one->rank = rank;
    loads[one->rank] += one->cost;
  }
  free(loads);
  qsort(matrices, count, sizeof *matrices, compare_matrices);
  size_t end = 0;
  for (int rank = 0; rank <= ranks; rank++) {
    while (end < count && matrices[end].rank < rank) end++;
    cuts[rank] = end;
  }
  return HALAY_OK;
}
