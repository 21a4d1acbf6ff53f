/* One pass of a step over the shards that this rank owns. Each slice of a bucket goes through these
 * states, and up to TRANSFER_SLOTS are under way at once:
 *
 *   waiting --pack, open--> opening --kernel, close--> closing --unpack--> done
 *
 * The sources are all ranks' gradients, until a pass has kept their sum. */
#ifndef HALAY_RUNTIME_STEP_CPU_PIPELINE_H
#define HALAY_RUNTIME_STEP_CPU_PIPELINE_H

#include "runtime/step/cpu/route.h"

/* Collective. */
halay_status pipeline_run(halay_optimizer *optimizer, pass what);

#endif
