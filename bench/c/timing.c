#include "bench/c/timing.h"

#include "cli/errors.h"
#include "cli/stopwatch.h"

#include <mpi.h>
#include <stdlib.h>

enum { STEPS_PER_ROUND = 5, WARM_UP_STEPS = 2 };

/* A step lasts from the moment all ranks have gradients until the last one is done. */
static double time_one_step(variant *timed) {
  timed->prepare(timed);
  MPI_Barrier(MPI_COMM_WORLD);
  stopwatch watch = stopwatch_start();
  timed->run(timed);
  double ms = 1e3 * stopwatch_lap(&watch);
  MPI_Allreduce(MPI_IN_PLACE, &ms, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return ms;
}

static int compare_times(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The variants alternate in short rounds, so that a drift in the machine's speed affects all of
 * them alike. A variant starts each round with untimed steps, which bring its data back into the
 * cache. */
void timing_run(timing *self) {
  size_t steps = (size_t)self->steps;
  double *times = allocate((size_t)self->count * steps, sizeof *times);
  for (size_t first = 0; first < steps; first += STEPS_PER_ROUND)
    for (int i = 0; i < self->count; i++) {
      for (int warm = 0; warm < WARM_UP_STEPS; warm++) time_one_step(self->variants[i]);
      for (size_t step = first; step < steps && step < first + STEPS_PER_ROUND; step++)
        times[(size_t)i * steps + step] = time_one_step(self->variants[i]);
    }
  for (int i = 0; i < self->count; i++) {
    double *own = times + (size_t)i * steps;
    qsort(own, steps, sizeof *own, compare_times);
    self->median_ms[i] = (own[(steps - 1) / 2] + own[steps / 2]) / 2;
  }
  free(times);
}
