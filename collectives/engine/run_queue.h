/* Runs a process set's ready operations: like allreduces fused into a batch, and the rest one by
 * one. */
#pragma once

#include "collectives/engine/engine.h"

/* Runs the next batch to its end, or grants an exclusive call. Needs the progress lock. */
halay_status process_set_run_next(process_set *self);
