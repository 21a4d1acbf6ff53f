/* The driver of a step, on either device. */
#pragma once

#include "runtime/optimizer.h"

/* Collective, within an exclusive call. `status` is the outcome of the caller's own checks. */
halay_status step_take(halay_optimizer *optimizer, halay_status status, bool is_async);

/* After a checkpoint has been loaded: the next step follows on from these counts. */
void step_resume_from(halay_optimizer *optimizer, int64_t taken, int64_t applied);
