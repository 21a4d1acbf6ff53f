/* Finds the operation that has waited longest, and the ranks that it waits for. */
#pragma once

#include "collectives/engine/engine.h"

/* Warns of that operation, or breaks the communicator at its deadline. Needs the progress lock. */
halay_status engine_check_stalls(op_engine *self);
