#include "runtime/log_queue.h"

#include "collectives/comm/call_check.h"
#include "collectives/comm/waiting.h"

#include <stdlib.h>
#include <string.h>

/* These flags lie above the step's own in its header. */
enum {
  HAS_ROWS = 1 << LOG_QUEUE_FIRST_FLAG_BIT,
  HAS_WRITER = 2 * HAS_ROWS,
  IS_NOT_IN_ONE_EPOCH = 4 * HAS_ROWS
};

static void clear(log_queue *self) {
  self->records.bytes = 0;
  memset(self->hook_calls, 0, sizeof self->hook_calls);
  list_clear(&self->rows, self->free_row);
}

uint32_t log_queue_step_flags(const log_queue *self) {
  return (self->rows.count > 0 ? HAS_ROWS : 0) | (self->writing_callbacks ? HAS_WRITER : 0) |
         (self->open_epochs != 1 ? IS_NOT_IN_ONE_EPOCH : 0);
}

halay_status log_queue_step(log_queue *self, communicator *comm, uint32_t flags, bool has_joined) {
  self->gathers_at_epoch_end = self->gathers_at_train_end =
      (flags & HAS_WRITER) && !(flags & IS_NOT_IN_ONE_EPOCH);
  if (flags & HAS_ROWS) TRY(log_queue_gather(self, comm));
  clear(self);
  if (has_joined && self->writing_callbacks) self->request_batch_rows(self->writing_callbacks);
  return HALAY_OK;
}

/* The latest headers hold the size of each rank's records. */
static halay_status gather_records(log_queue *self, communicator *comm) {
  const comm_topology *topology = comm_topology_of(comm);
  size_t *cuts = calloc((size_t)topology->size + 1, sizeof *cuts);
  for (int rank = 0; cuts && rank < topology->size; rank++)
    cuts[rank + 1] = cuts[rank] + call_headers(comm)[rank].number;
  char *all = cuts ? malloc(cuts[topology->size] + 1) : NULL;
  halay_status status = share_status(comm, all ? HALAY_OK : OUT_OF_MEMORY("the ranks' logs"));
  if (status == HALAY_OK && self->records.bytes > 0)
    memcpy(all + cuts[topology->rank], self->records.data, self->records.bytes);
  if (status == HALAY_OK) status = comm_allgather_ragged(comm, all, cuts);
  if (status == HALAY_OK && self->rows.count > 0) self->write_rows(self, all, cuts, topology->size);
  comm_free_buffer(comm, all);
  free(cuts);
  return status;
}

halay_status log_queue_gather(log_queue *self, communicator *comm) {
  TRY(check_call(comm, &(call_check){.call = this_thread()->call,
                                     .number = self->records.bytes,
                                     .flags = log_queue_step_flags(self)}));
  if (call_headers(comm)[0].flags & HAS_ROWS) TRY(gather_records(self, comm));
  clear(self);
  return HALAY_OK;
}

void log_queue_write_alone(log_queue *self) {
  if (self->rows.count > 0)
    self->write_rows(self, self->records.data ? self->records.data : "",
                     (size_t[]){0, self->records.bytes}, 1);
  clear(self);
}

halay_status log_queue_take_failure(log_queue *self) {
  if (!self->failure[0]) return HALAY_OK;
  halay_status status = FAIL(HALAY_ERROR_FILE, "a log lacks rows: %s", self->failure);
  self->failure[0] = '\0';
  return status;
}

halay_status log_queue_finish(log_queue *self, communicator *comm) {
  TRY(log_queue_gather(self, comm));
  return share_status(comm, log_queue_take_failure(self));
}

void log_queue_free(log_queue *self) {
  clear(self);
  free(self->records.data);
}
