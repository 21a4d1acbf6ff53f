/* What a step's kernels decided: the norm, and whether to skip. The host counts a step as applied
 * when it queues it, and takes that back here if it must. */
#ifndef HALAY_RUNTIME_STEP_CLIP_RESULT_H
#define HALAY_RUNTIME_STEP_CLIP_RESULT_H

#include "runtime/optimizer.h"

/* Completes the report, the counts and the loss scale. It may wait for the GPU. */
halay_status clip_result_await(halay_optimizer *optimizer);
/* The same, but only under a dynamic loss scale, which the next step depends on. */
halay_status clip_result_settle(halay_optimizer *optimizer);

/* Moves the kernels' record into optimizer->steps.non_finite, and takes back the steps that they
 * dropped. It waits for the GPU, and must follow clip_result_await. */
halay_status clip_result_read_non_finite(halay_optimizer *optimizer);

#endif
