/* The supervisor's event loop, over host daemons, mpirun, ssh shims, signals and timers. */
#pragma once

#include "launch/supervisor/attempt.h"

/* Waits for up to TICK_MS, then handles every event that has arrived. */
void events_poll(attempt *self);
