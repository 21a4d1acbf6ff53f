/* Waiting with a deadline. */
#include "collectives/mpi_set.h"
#include "core/util.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>

static const double spin_seconds = 100e-6;
static const double yield_seconds = 5e-3;
static const double longest_nap_seconds = 1e-3;
/* A longer turn means that this process was suspended, and probably the whole job with it. */
static const double longest_turn_seconds = 0.25;

static halay_status time_out(process_set *set, int rank) {
  char missing[64] = "the other ranks";
  if (rank == OWN_GPU) snprintf(missing, sizeof missing, "its GPU, which may await another rank");
  if (rank >= 0) snprintf(missing, sizeof missing, "rank %d", rank);
  return set_break(set, FAIL(HALAY_ERROR_TIMEOUT,
                             "%s on rank %d has waited %g s for %s; the limit is timeout_seconds, "
                             "or else HALAY_TIMEOUT_SECONDS",
                             set->call, set->layout.rank, set->timeout_seconds, missing));
}

double wait_clock_tick(wait_clock *clock) {
  double now = now_seconds();
  if (clock->last_turn > 0) clock->waited += fmin(now - clock->last_turn, longest_turn_seconds);
  clock->last_turn = now;
  return clock->waited;
}

halay_status set_idle(process_set *set, wait_clock *clock, int rank) {
  double waited = wait_clock_tick(clock);
  if (waited > set->timeout_seconds) return time_out(set, rank);
  if (waited < spin_seconds && !set->layout.crowded) {
    cpu_relax();
  } else if (waited < yield_seconds) {
    sched_yield();
  } else {
    TRY(set_listen_for_faults(set));
    /* Naps grow with the wait, so oversleeping adds about 1% to it. */
    double nap = fmin(waited / 100, longest_nap_seconds);
    nanosleep(&(struct timespec){.tv_nsec = (long)(nap * 1e9)}, NULL);
  }
  return HALAY_OK;
}

halay_status mpi_wait(process_set *set, MPI_Request *request) {
  for (wait_clock clock = {0};;) {
    int done = 0;
    TRY_MPI(set, MPI_Test, request, &done, MPI_STATUS_IGNORE);
    if (done) return HALAY_OK;
    TRY(set_idle(set, &clock, ANY_RANK));
  }
}
