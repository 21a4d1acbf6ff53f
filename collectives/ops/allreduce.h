#pragma once

#include "collectives/ops/resources.h"

/* Collective. Reduces the tensors as one. A segment with no memory, which a joined rank has, counts
 * as zeros and receives nothing. */
halay_status run_allreduce(op_resources *ops, const op_spec *spec, const segment *tensors,
                           size_t count, bool has_joined_ranks);
