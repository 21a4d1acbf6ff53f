/* Finding the cause, once a dynamic loss scale has skipped too many steps at its floor. */
#pragma once

#include "runtime/optimizer.h"

/* Runs before the step. Fails if one of this rank's gradients is not finite. */
halay_status overflow_check_own_gradients(halay_optimizer *optimizer);
/* Runs after the step. Fails on all ranks if it was skipped, since the sum then overflowed. */
halay_status overflow_check_sum(halay_optimizer *optimizer);
