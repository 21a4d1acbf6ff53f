/* Assigns each matrix to the one rank that orthogonalizes it. Every rank makes the same plan. */
#pragma once

#include "core/status.h"

typedef struct planned_matrix {
  size_t tensor;
  double cost;
  int rank;
} planned_matrix;

/* Sets each matrix's rank, and sorts the matrices by rank and then by falling cost. Rank r then has
 * those from cuts[r] to cuts[r + 1]. The busiest rank has at most 4/3 of the cost that the
 * best assignment would give it. */
halay_status matrix_plan_make(planned_matrix *matrices, size_t count, int ranks, size_t *cuts);
