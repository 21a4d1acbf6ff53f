/* Creating and freeing an optimizer with all of its parts. */
#pragma once

#include "runtime/optimizer.h"

/* Collective. Waits for the last save and the last steps, and returns any failure of theirs. */
halay_status optimizer_finish(halay_optimizer *optimizer);
/* Collective. Takes a halay_optimizer. */
void optimizer_free(void *item);
