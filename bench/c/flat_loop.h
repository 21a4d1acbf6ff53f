/* The simplest possible sharded step, as a baseline: short loops over an MPI shared window, which
 * treat the model as one tensor and check nothing. The compiler vectorizes the loops. */
#pragma once

#include "bench/c/timing.h"

/* Collective. Adds nothing unless the step is AdamW or LAMB without clipping, on 2 ranks of one
 * host that has enough shared memory. */
void add_flat_loop_variant(const step_config *config, timing *times);
