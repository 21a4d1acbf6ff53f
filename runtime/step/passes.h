/* The middle of a step, once for each kind of device. All are collective, and follow the header. */
#ifndef HALAY_RUNTIME_STEP_PASSES_H
#define HALAY_RUNTIME_STEP_PASSES_H

#include "runtime/optimizer.h"

/* The gradients are complete, and the step's tables are filled. */
halay_status cpu_passes_update(halay_optimizer *optimizer);

/* Completes the gradients and queues their reduction. */
halay_status gpu_passes_gather(halay_optimizer *optimizer);
halay_status gpu_passes_update(halay_optimizer *optimizer, bool applies);

#endif
