#pragma once

#include "collectives/ops/resources.h"

/* Collective. Runs a broadcast, an allgather, an alltoall or a reduce-scatter. An error is the same
 * on all ranks, unless it breaks the communicator. */
halay_status run_movement(op_resources *ops, const op_spec *spec, op_data *data);
