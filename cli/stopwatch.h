#pragma once

#include <time.h>

typedef struct timespec stopwatch;

static inline stopwatch stopwatch_start(void) {
  stopwatch watch;
  clock_gettime(CLOCK_MONOTONIC, &watch);
  return watch;
}

/* Returns the seconds since the start or the previous lap. */
static inline double stopwatch_lap(stopwatch *watch) {
  stopwatch before = *watch;
  *watch = stopwatch_start();
  return (double)(watch->tv_sec - before.tv_sec) + 1e-9 * (double)(watch->tv_nsec - before.tv_nsec);
}
