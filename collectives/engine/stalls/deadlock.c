#include "collectives/engine/stalls/deadlock.h"

#include <stdio.h>
#include <string.h>

void deadlock_note_blocked(op_engine *self, const halay_handle *handle) {
  if (pthread_mutex_trylock(&self->progress_lock) != 0) return;
  if (!self->last_op.is_blocked && handle->state != DONE) {
    engine_set_last_op(self, handle);
    self->last_op.is_blocked = self->must_announce_block = true;
    engine_poll_process_set(self, self->global_set);
  }
  pthread_mutex_unlock(&self->progress_lock);
}

/* Counts the ranks from `first` on that wait for the same name as `first`. */
static int count_alike(const communicator *comm, int first) {
  int end = first + 1;
  while (end < comm->topology.size &&
         strcmp(comm->last_seen_ops[end].name, comm->last_seen_ops[first].name) == 0)
    end++;
  return end - first;
}

#define APPEND(...) snprintf(text + strlen(text), sizeof text - strlen(text), __VA_ARGS__)

void deadlock_check(op_engine *self) {
  const communicator *comm = self->comm;
  int size = comm->topology.size;
  /* This round may have ended rank 0's own wait, so its message is no proof that it is blocked. */
  if (comm->topology.rank != 0 || !self->last_op.is_blocked || self->has_warned_of_deadlock) return;
  for (int rank = 0; rank < size; rank++)
    if (!comm->last_seen_ops[rank].is_blocked) return;
  if (count_alike(comm, 0) == size) return;
  char text[ERROR_TEXT_BYTES / 2] = "";
  for (int rank = 0, count = 0; rank < size; rank += count) {
    count = count_alike(comm, rank);
    APPEND("%s rank%s %d", rank > 0 ? "," : "", count > 1 ? "s" : "", rank);
    if (count > 1) APPEND(" to %d", rank + count - 1);
    APPEND(" in '%s'", comm->last_seen_ops[rank].name);
  }
  self->has_warned_of_deadlock = true;
  log_write(&self->settings->log, HALAY_LOG_WARNING,
            "all ranks are waiting, and for different things:%s; every rank must make each "
            "collective call, in the same order",
            text);
}
