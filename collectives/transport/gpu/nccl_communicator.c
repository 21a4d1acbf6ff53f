#include "collectives/transport/gpu/nccl_communicator.h"

#include "collectives/comm/call_check.h"

#include <stdlib.h>

static int async_result(const communicator *self) {
  int result = NCCL_SUCCESS;
  int asking = self->nccl.async_error(self->comm, &result);
  return asking == NCCL_SUCCESS ? result : asking;
}

/* ---- Calls. */

halay_status communicator_begin(communicator *self) {
  pthread_mutex_lock(&self->lock);
  /* The watchdog records its fault before it aborts, so this finds an aborted communicator too. */
  halay_status status = set_check(self->set);
  if (status != HALAY_OK) pthread_mutex_unlock(&self->lock);
  return status;
}

static halay_status settle(communicator *self, const char *what, int result) {
  /* An init that does not block may report success while it is still under way. */
  if (result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS) result = async_result(self);
  for (wait_clock clock = {0}; result == NCCL_IN_PROGRESS; result = async_result(self))
    TRY(set_idle(self->set, &clock, ANY_RANK));
  /* NCCL 2.19 to 2.25 keep the communicator in the thread's group list until another call on it,
   * and crash if the thread uses a different communicator first. */
  if (result == NCCL_SUCCESS) result = self->nccl.count(self->comm, &(int){0});
  if (result == NCCL_SUCCESS) return HALAY_OK;
  return set_break_all(self->set, nccl_fail(&self->nccl, what, result));
}

halay_status communicator_end(communicator *self, const char *what, int result) {
  halay_status status = settle(self, what, result);
  if (status == HALAY_OK)
    status = self->device->record(self->device, self->latest_call, self->stream);
  self->has_unwatched_work = true;
  pthread_mutex_unlock(&self->lock);
  return status;
}

/* ---- The watchdog's side. */

/* The deadline applies to what was queued when the watch began, so a stream that is always busy but
 * keeps moving never reaches it. An idle one costs no CUDA call. */
static halay_status inspect(communicator *self, const gpu_device *card, double timeout_seconds) {
  if (!self->comm || set_is_broken(self->set) || (!self->is_watched && !self->has_unwatched_work))
    return HALAY_OK;
  int result = async_result(self);
  if (result != NCCL_SUCCESS) return nccl_fail(&self->nccl, "an NCCL operation", result);
  if (!self->is_watched) {
    TRY(card->record(card, self->watched, self->stream));
    self->has_unwatched_work = false;
    self->watched_for = (wait_clock){0};
  }
  bool is_done = false;
  TRY(card->query(card, self->watched, &is_done));
  self->is_watched = !is_done;
  if (is_done || wait_clock_tick(&self->watched_for) <= timeout_seconds) return HALAY_OK;
  return FAIL(HALAY_ERROR_TIMEOUT,
              "an NCCL operation has waited %g s for the other ranks; the limit is "
              "timeout_seconds, or else HALAY_TIMEOUT_SECONDS",
              timeout_seconds);
}

halay_status communicator_inspect(communicator *self, const gpu_device *card,
                                  double timeout_seconds) {
  pthread_mutex_lock(&self->lock);
  halay_status status = inspect(self, card, timeout_seconds);
  pthread_mutex_unlock(&self->lock);
  return status;
}

/* After a CUDA fault nothing runs any more, and the program's own calls fail too. */
bool communicator_has_work_in_flight(const communicator *self, const gpu_device *card) {
  bool is_done = false;
  return card->query(card, self->latest_call, &is_done) == HALAY_OK && !is_done;
}

void communicator_abort(communicator *self) {
  pthread_mutex_lock(&self->lock);
  if (self->comm) self->nccl.abort(self->comm);
  self->comm = NULL;
  pthread_mutex_unlock(&self->lock);
}

/* ---- Opening and closing. */

halay_status communicator_init(communicator *self, const gpu_device *card, process_set *set) {
  *self = (communicator){.set = set, .device = card, .lock = PTHREAD_MUTEX_INITIALIZER};
  TRY(nccl_library_load(&self->nccl));
  TRY(card->create_stream(card, &self->stream));
  TRY(card->create_event(card, &self->latest_call));
  return card->create_event(card, &self->watched);
}

void communicator_free(communicator *self) {
  self->device->destroy_event(self->device, self->watched);
  self->device->destroy_event(self->device, self->latest_call);
  self->device->destroy_stream(self->device, self->stream);
}

static halay_status make_id(communicator *self, nccl_id *id) {
  if (!id) return OUT_OF_MEMORY("NCCL's identifier");
  int result = set_layout_of(self->set)->rank == 0 ? self->nccl.unique_id(id) : NCCL_SUCCESS;
  if (result == NCCL_SUCCESS) return HALAY_OK;
  return set_break_all(self->set, nccl_fail(&self->nccl, "ncclGetUniqueId", result));
}

static halay_status init_rank(communicator *self, const nccl_id *id) {
  const set_layout *layout = set_layout_of(self->set);
  nccl_config config = NCCL_NON_BLOCKING;
  int previous = 0;
  TRY(self->device->enter(self->device, &previous));
  int result = self->nccl.init(&self->comm, layout->size, *id, layout->rank, &config);
  self->device->leave(self->device, previous);
  return settle(self, "ncclCommInitRankConfig", result);
}

halay_status communicator_connect(communicator *self) {
  nccl_id *id = calloc(1, sizeof *id);
  halay_status status = agree_on_outcome(self->set, make_id(self, id));
  if (status == HALAY_OK) status = set_broadcast(self->set, id, sizeof *id, 0);
  if (status == HALAY_OK) status = communicator_begin(self);
  if (status == HALAY_OK) {
    status = init_rank(self, id);
    pthread_mutex_unlock(&self->lock);
  }
  set_free(self->set, id);
  return status;
}

/* If the set is broken, or breaks here, the watchdog aborts the communicator instead. */
void communicator_disconnect(communicator *self) {
  if (communicator_begin(self) != HALAY_OK) return;
  if (self->comm && settle(self, "ncclCommFinalize", self->nccl.finalize(self->comm)) == HALAY_OK) {
    self->nccl.destroy(self->comm);
    self->comm = NULL;
  }
  pthread_mutex_unlock(&self->lock);
}
