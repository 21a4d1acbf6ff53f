#include "collectives/engine/op_history.h"

#include "collectives/comm/call_check.h"
#include "collectives/engine/handle.h"
#include "core/util.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void op_history_note(op_history *self, int kind, const char *name, int64_t step) {
  size_t index = self->count++ % RING_LENGTH;
  last_seen_op *what = &self->ring[index].what;
  self->ring[index].kind = kind;
  what->step = step;
  *(char *)mempcpy(what->name, name, strnlen(name, sizeof what->name - 1)) = '\0';
}

void op_history_describe_ring(const op_history *self, char text[RING_TEXT_BYTES]) {
  for (size_t i = self->count - min_size(self->count, RING_LENGTH); i < self->count; i++) {
    const last_seen_op *what = &self->ring[i % RING_LENGTH].what;
    char operation[80];
    describe_operation(self->ring[i % RING_LENGTH].kind, what->name, operation, sizeof operation);
    snprintf(text + strlen(text), RING_TEXT_BYTES - strlen(text), "%s %s", *text ? ";" : "",
             operation);
    if (what->step > 0)
      snprintf(text + strlen(text), RING_TEXT_BYTES - strlen(text), " in step %" PRId64,
               what->step);
  }
}

typedef struct time_spent {
  double compute, waiting, communication;
} time_spent;

#define TIMES "compute %.3f, waiting %.3f, communication %.3f"

/* The slowest rank is the one that waits least, since the others wait for it. */
static void log_summary(const time_spent *all, const communicator *comm, const logger *log) {
  int ranks = comm->topology.size;
  int slowest = 0;
  time_spent mean = {0};
  for (int rank = 0; rank < ranks; rank++) {
    if (all[rank].waiting < all[slowest].waiting) slowest = rank;
    mean.compute += all[rank].compute / ranks;
    mean.waiting += all[rank].waiting / ranks;
    mean.communication += all[rank].communication / ranks;
  }
  logger always = *log;
  always.lowest = HALAY_LOG_DEBUG;
  log_write(&always, HALAY_LOG_INFO, "summary, in seconds, for the mean of %d rank(s): " TIMES,
            ranks, mean.compute, mean.waiting, mean.communication);
  log_write(&always, HALAY_LOG_INFO, "summary, in seconds, for the slowest, rank %d on %s: " TIMES,
            slowest, comm_host_name(comm, slowest), all[slowest].compute, all[slowest].waiting,
            all[slowest].communication);
}

halay_status op_history_write_summary(const op_history *self, communicator *comm,
                                      const logger *log) {
  const comm_topology *topology = &comm->topology;
  time_spent *all = calloc((size_t)topology->size, sizeof *all);
  halay_status status = share_status(comm, all ? HALAY_OK : OUT_OF_MEMORY("the summary"));
  if (status == HALAY_OK) {
    double compute =
        now_seconds() - self->began_at - self->blocked_seconds - self->exclusive_call_seconds;
    all[topology->rank] =
        (time_spent){fmax(compute, 0), self->waiting_seconds, self->communication_seconds};
    status = comm_allgather(comm, all, sizeof *all);
  }
  if (status == HALAY_OK && topology->rank == 0) log_summary(all, comm, log);
  comm_free_buffer(comm, all);
  return status;
}
