/* Waiting with a deadline, and what happens to a process set when a wait or MPI fails. */
#include "collectives/mpi_set.h"
#include "core/util.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

static const double spin_seconds = 100e-6;
static const double yield_seconds = 5e-3;
static const double longest_nap_seconds = 1e-3;
/* A longer turn means that this process was suspended, and probably the whole job with it. */
static const double longest_turn_seconds = 0.25;

bool set_is_broken(const process_set *set) { return set->fault != HALAY_OK; }

static halay_status break_set(process_set *set, halay_status status) {
  set->fault = status;
  snprintf(set->fault_text, sizeof set->fault_text, "%s", halay_last_error());
  return status;
}

halay_status set_check(const process_set *set) {
  if (set_is_broken(set))
    return FAIL(set->fault, "the context is broken by an earlier error: %s", set->fault_text);
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized ? FAIL(HALAY_ERROR_ORDER, "MPI was finalized before halay_shutdown") : HALAY_OK;
}

void set_free(const process_set *set, void *memory) {
  if (!set_is_broken(set)) free(memory);
}

halay_status mpi_check(process_set *set, const char *what, int code) {
  if (code == MPI_SUCCESS) return HALAY_OK;
  char reason[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, reason, &length);
  return break_set(set, FAIL(HALAY_ERROR_TRANSPORT, "%s: %s failed on rank %d: %s", set->call, what,
                             set->layout.rank, reason));
}

static halay_status time_out(process_set *set, int rank) {
  char missing[32] = "the other ranks";
  if (rank >= 0) snprintf(missing, sizeof missing, "rank %d", rank);
  return break_set(set, FAIL(HALAY_ERROR_TIMEOUT,
                             "%s on rank %d has waited %g s for %s; the limit is timeout_seconds, "
                             "or else HALAY_TIMEOUT_SECONDS",
                             set->call, set->layout.rank, set->timeout_seconds, missing));
}

halay_status set_idle(process_set *set, wait_clock *clock, int rank) {
  double now = now_seconds();
  if (clock->last_turn > 0) clock->waited += fmin(now - clock->last_turn, longest_turn_seconds);
  clock->last_turn = now;
  double waited = clock->waited;
  if (waited > set->timeout_seconds) return time_out(set, rank);
  if (waited < spin_seconds && !set->layout.crowded) {
    cpu_relax();
  } else if (waited < yield_seconds) {
    sched_yield();
  } else {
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
    TRY(set_idle(set, &clock, -1));
  }
}
