/* Tests a program's claim that all ranks have the same gradients, which spares their reduction. */
#pragma once

#include "runtime/optimizer.h"

/* Collective. Compares checksums of the ranks' borrowed gradients. */
halay_status equal_gradients_check(halay_optimizer *optimizer, bool *are_equal);
