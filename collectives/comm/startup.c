#include "collectives/comm/startup.h"

#include "collectives/comm/waiting.h"
#include "collectives/mpi/launcher.h"
#include "collectives/mpi/lifetime.h"
#include "core/halayrun_protocol.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Returns false unless halayrun has started this rank. */
static bool tell_halayrun(char kind, const char *text) {
  const char *rank = getenv(RANK_ENV);
  return rank && daemon_tell(kind, (int)strtol(rank, NULL, 10), text);
}

typedef struct start_wait {
  communicator *comm;
  wait_clock clock;
  bool may_tell_halayrun, is_watched_by_halayrun;
} start_wait;

/* halayrun takes over the warnings and the deadline, because it knows which rank is late. */
static halay_status idle_while_starting(void *argument, int rank) {
  start_wait *self = argument;
  if (self->may_tell_halayrun) {
    const timeouts *limits = &self->comm->settings->timeouts;
    char numbers[2][NUMBER_BYTES];
    char text[sizeof numbers];
    snprintf(text, sizeof text, "%s %s", format_number(limits->warning_seconds, numbers[0]),
             format_number(limits->timeout_seconds, numbers[1]));
    self->is_watched_by_halayrun = tell_halayrun(RANK_STARTS_MPI, text);
    self->may_tell_halayrun = false;
  }
  return self->is_watched_by_halayrun ? comm_back_off(self->comm, wait_clock_tick(&self->clock))
                                      : comm_idle(self->comm, &self->clock, rank);
}

halay_status startup_acquire_mpi(communicator *comm, const halay_options *given) {
  if (given->allgather && given->mpi_comm != 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: give mpi_comm or allgather, not both");
  if (!given->allgather && (given->rank != 0 || given->world_size != 0))
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: rank and world_size need an allgather");
  if (given->allgather &&
      (given->rank < 0 || given->rank >= given->world_size || given->world_size > INT_MAX))
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: there is no rank %" PRId64 " of %" PRId64,
                given->rank, given->world_size);
  start_wait wait = {.comm = comm, .may_tell_halayrun = !given->allgather};
  TRY(mpi_acquire(given, (start_waiter){idle_while_starting, &wait}));
  if (wait.is_watched_by_halayrun) tell_halayrun(RANK_HAS_STARTED_MPI, "");
  return HALAY_OK;
}

/* Under a launcher whose protocol MPI does not speak, every process starts as rank 0 of 1. */
halay_status startup_check_world(const halay_options *given, int rank, int size) {
  if (!given->allgather)
    return given->mpi_comm == 0 && size == 1 ? launcher_check_alone() : HALAY_OK;
  if (rank == given->rank && size == given->world_size) return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER,
              "halay_init: this process is to be rank %" PRId64 " of %" PRId64 ", but MPI, which "
              "starts only once in a process, has it as rank %d of %d",
              given->rank, given->world_size, rank, size);
}
