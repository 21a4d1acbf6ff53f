/* Buckets that travel before the step.
 *
 * A bucket whose tensors are all marked ready becomes a task of the engine's, which runs once every
 * rank has asked for it, in the order of all else. The step reduces whatever is left. */
#ifndef HALAY_RUNTIME_STEP_OVERLAP_H
#define HALAY_RUNTIME_STEP_OVERLAP_H

#include "runtime/optimizer.h"

/* The tensor has just been marked ready. */
halay_status overlap_note_ready(halay_optimizer *optimizer, size_t tensor);
/* After the step's header. Completes the bucket's gradients, unless that has been done. */
halay_status overlap_complete_bucket(halay_optimizer *optimizer, size_t bucket);
/* After the step. */
void overlap_reset(halay_optimizer *optimizer);

#endif
