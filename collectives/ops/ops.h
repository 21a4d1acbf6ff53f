/* The named collectives themselves. Each is collective over the fabric's set, which has agreed on
 * the spec. An error that leaves the set whole is the same on all its ranks. */
#ifndef HALAY_COLLECTIVES_OPS_OPS_H
#define HALAY_COLLECTIVES_OPS_OPS_H

#include "collectives/engine/handle.h"
#include "collectives/ops/executor.h"

/* Several tensors as one. A segment with no memory gives zeros and takes nothing. */
halay_status run_allreduce(op_executor *executor, const op_spec *spec, const segment *tensors,
                           size_t count, bool has_joined_ranks);
/* Any other kind that has a tensor. */
halay_status run_movement(op_executor *executor, const op_spec *spec, op_data *data);

/* The whole reduction, from the tensors' type to the same. */
static inline formula reduction_formula(const op_spec *spec, int ranks) {
  return (formula){(halay_reduction)spec->reduction,
                   (halay_dtype)spec->dtype,
                   (halay_dtype)spec->dtype,
                   spec->reduction == HALAY_AVERAGE ? ranks : 1,
                   spec->prescale,
                   spec->postscale};
}

#endif
