#pragma once

#include "core/status.h"

/* While MPI starts, `idle` runs at each poll of a wait for `rank`, which is -1 if the late rank is
 * unknown. A failure ends the wait. Under a launcher, the first call comes before MPI starts. Only
 * that call may read the environment, since MPI's thread then changes it. */
typedef struct start_waiter {
  halay_status (*idle)(void *argument, int rank);
  void *argument;
} start_waiter;
