/* What a step's kernels decided: the norm, and whether to skip. The host counts a step as applied
 * when it queues it, and takes that back here if it must. */
#ifndef HALAY_RUNTIME_DECISION_H
#define HALAY_RUNTIME_DECISION_H

#include "runtime/optimizer.h"

/* Completes the report, the counts and the loss scale. It may wait for the GPU. */
halay_status decision_await(halay_optimizer *optimizer);
/* The same, but only where the step may have been skipped. */
halay_status decision_settle(halay_optimizer *optimizer);

#endif
