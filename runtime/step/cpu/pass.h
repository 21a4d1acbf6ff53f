/* One pass of a step over this rank's part of each bucket, through the host pipeline. The kernel's
 * sources are all ranks' gradients, until a pass has kept their sum. */
#pragma once

#include "runtime/step/cpu/route.h"

/* Collective. */
halay_status cpu_pass_run(halay_optimizer *optimizer, pass what);
