/* Buckets that travel before the step.
 *
 * A bucket whose tensors are all marked ready becomes a task of the engine's, which runs once every
 * rank has asked for it, in the order of all else. The step reduces whatever is left. */
#ifndef HALAY_RUNTIME_STEP_BATCH_OVERLAP_H
#define HALAY_RUNTIME_STEP_BATCH_OVERLAP_H

#include "runtime/optimizer.h"

/* After the step's header, these do gradients_complete on the buckets that have not had it yet. */
halay_status overlap_complete_bucket(halay_optimizer *optimizer, size_t bucket);
halay_status overlap_complete_all(halay_optimizer *optimizer);

#endif
