/* A step opens with a call check: the ranks exchange a small header, to check that they mean the
 * same update and to share the flags and sample weights that may differ. */
#pragma once

#include "runtime/optimizer.h"

/* Collective. `status` is the outcome of the caller's own checks. Fills work.is_active and gives
 * the divisor of the summed gradients. An error changes no weight, gradient or state. */
halay_status step_header_exchange(halay_optimizer *optimizer, halay_status status, bool is_async,
                                  double *divisor);
