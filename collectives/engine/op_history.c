#include "collectives/engine/op_history.h"

#include "collectives/comm/call_check.h"
#include "collectives/engine/handle.h"
#include "core/util.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void journal_note(journal *self, int kind, const char *name, int64_t step) {
  size_t place = self->count++ % RING_LENGTH;
  sighting *what = &self->ring[place].what;
  self->ring[place].kind = kind;
  what->step = step;
  *(char *)mempcpy(what->name, name, strnlen(name, sizeof what->name - 1)) = '\0';
}

void journal_write_ring(const journal *self, int rank, const logger *log) {
  char text[RING_LENGTH * 128] = "";
  for (size_t i = self->count - min_size(self->count, RING_LENGTH); i < self->count; i++) {
    const sighting *what = &self->ring[i % RING_LENGTH].what;
    char operation[80];
    describe_operation(self->ring[i % RING_LENGTH].kind, what->name, operation, sizeof operation);
    snprintf(text + strlen(text), sizeof text - strlen(text), "%s %s in step %" PRId64,
             *text ? ";" : "", operation, what->step);
  }
  if (self->count > 0)
    log_write(log, HALAY_LOG_ERROR, "the last operations of rank %d, oldest first:%s", rank, text);
}

typedef struct time_spent {
  double compute, waiting, communication;
} time_spent;

#define TIMES "compute %.3f, waiting %.3f, communication %.3f"

/* The rank that the others wait for is the one that waits least. */
static void log_summary(const time_spent *all, const process_set *set, const logger *log) {
  int ranks = set_layout_of(set)->size;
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
            slowest, set_host_name(set, slowest), all[slowest].compute, all[slowest].waiting,
            all[slowest].communication);
}

halay_status journal_write_summary(const journal *self, process_set *set, const logger *log) {
  const set_layout *layout = set_layout_of(set);
  time_spent *all = calloc((size_t)layout->size, sizeof *all);
  halay_status status = agree_on_outcome(set, all ? HALAY_OK : OUT_OF_MEMORY("the summary"));
  if (status == HALAY_OK) {
    double compute = now_seconds() - self->began_at - self->blocked_seconds - self->turn_seconds;
    all[layout->rank] =
        (time_spent){fmax(compute, 0), self->waiting_seconds, self->communication_seconds};
    status = set_allgather(set, all, sizeof *all);
  }
  if (status == HALAY_OK && layout->rank == 0) log_summary(all, set, log);
  set_free(set, all);
  return status;
}
