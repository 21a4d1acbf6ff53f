#include "collectives/gpu/communicator.h"

#include "collectives/agreement.h"
#include "core/threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WATCH_NANOSECONDS = 100000000, NANOSECONDS = 1000000000 };

void communicator_abort(communicator *self) {
  pthread_mutex_lock(&self->lock);
  if (self->comm) self->nccl.abort(self->comm);
  self->comm = NULL;
  pthread_mutex_unlock(&self->lock);
}

halay_status communicator_check(communicator *self) {
  halay_status verdict = self->verdict;
  return verdict == HALAY_OK ? verdict : FAIL(verdict, "%s", self->verdict_text);
}

static int async_result(const communicator *self) {
  int result = NCCL_SUCCESS;
  int asking = self->nccl.async_error(self->comm, &result);
  return asking == NCCL_SUCCESS ? result : asking;
}

/* ---- The watchdog. */

typedef struct watch {
  bool is_on;
  wait_clock clock;
} watch;

/* The deadline applies to what was queued when the watch began, so a stream that is always busy but
 * keeps moving never reaches it. An idle one costs no CUDA call. */
static halay_status inspect(communicator *self, watch *current) {
  const gpu_device *card = &self->device;
  if (!current->is_on && !self->has_unwatched_work) return HALAY_OK;
  int result = async_result(self);
  if (result != NCCL_SUCCESS) return nccl_fail(&self->nccl, "an NCCL operation", result);
  if (!current->is_on) {
    TRY(card->record(card, self->watched, self->stream));
    self->has_unwatched_work = false;
    current->clock = (wait_clock){0};
  }
  bool is_done = false;
  TRY(card->query(card, self->watched, &is_done));
  current->is_on = !is_done;
  if (is_done || wait_clock_tick(&current->clock) <= self->timeout_seconds) return HALAY_OK;
  return FAIL(HALAY_ERROR_TIMEOUT,
              "an NCCL operation has waited %g s for the other ranks, and was aborted; the limit "
              "is timeout_seconds, or else HALAY_TIMEOUT_SECONDS",
              self->timeout_seconds);
}

static void doze(communicator *self) {
  struct timespec until;
  clock_gettime(CLOCK_MONOTONIC, &until);
  until.tv_nsec += WATCH_NANOSECONDS;
  until.tv_sec += until.tv_nsec / NANOSECONDS;
  until.tv_nsec %= NANOSECONDS;
  pthread_cond_timedwait(&self->wake, &self->lock, &until);
}

static void *keep_watch(void *argument) {
  communicator *self = argument;
  pthread_setname_np(pthread_self(), "halay-watchdog");
  halay_status status = self->device.adopt_thread(&self->device);
  watch current = {0};
  pthread_mutex_lock(&self->lock);
  while (status == HALAY_OK && self->comm && !self->is_closing) {
    status = inspect(self, &current);
    if (status == HALAY_OK) doze(self);
  }
  if (status != HALAY_OK) {
    snprintf(self->verdict_text, sizeof self->verdict_text, "%s", halay_last_error());
    self->verdict = status;
    communicator_abort(self);
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

static halay_status start_watchdog(communicator *self) {
  int error = start_quiet_thread(&self->watchdog, keep_watch, self);
  self->has_watchdog = error == 0;
  return error ? FAIL(HALAY_ERROR_RESOURCE, "cannot start the thread that watches NCCL: %s",
                      strerror(error))
               : HALAY_OK;
}

/* ---- Calls. */

halay_status communicator_begin(communicator *self) {
  pthread_mutex_lock(&self->lock);
  if (self->comm) return HALAY_OK;
  pthread_mutex_unlock(&self->lock);
  halay_status verdict = communicator_check(self);
  return verdict == HALAY_OK ? set_check(self->set) : set_break_all(self->set, verdict);
}

static halay_status settle(communicator *self, const char *what, int result) {
  /* An init that does not block may report success while it is still under way. */
  if (result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS) result = async_result(self);
  for (wait_clock clock = {0}; result == NCCL_IN_PROGRESS; result = async_result(self))
    TRY(set_idle(self->set, &clock, ANY_RANK));
  if (result == NCCL_SUCCESS) return HALAY_OK;
  return set_break_all(self->set, nccl_fail(&self->nccl, what, result));
}

halay_status communicator_end(communicator *self, const char *what, int result) {
  halay_status status = settle(self, what, result);
  self->has_unwatched_work = true;
  pthread_mutex_unlock(&self->lock);
  return status;
}

/* ---- Opening and closing. */

static void init_locks(communicator *self) {
  pthread_mutexattr_t recursive;
  pthread_mutexattr_init(&recursive);
  pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
  pthread_mutex_init(&self->lock, &recursive);
  pthread_mutexattr_destroy(&recursive);
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&self->wake, &monotonic);
  pthread_condattr_destroy(&monotonic);
}

static halay_status prepare(communicator *self, const gpu_device *card, nccl_id *id) {
  if (!id) return OUT_OF_MEMORY("NCCL's identifier");
  TRY(nccl_library_load(&self->nccl));
  TRY(card->create_stream(card, &self->stream));
  TRY(card->create_event(card, &self->watched));
  int result = set_layout_of(self->set)->rank == 0 ? self->nccl.unique_id(id) : NCCL_SUCCESS;
  if (result == NCCL_SUCCESS) return HALAY_OK;
  return set_break_all(self->set, nccl_fail(&self->nccl, "ncclGetUniqueId", result));
}

static halay_status connect_ranks(communicator *self, const gpu_device *card, const nccl_id *id) {
  const set_layout *layout = set_layout_of(self->set);
  nccl_config config = NCCL_NON_BLOCKING;
  int previous = 0;
  TRY(card->enter(card, &previous));
  int result = self->nccl.init(&self->comm, layout->size, *id, layout->rank, &config);
  card->leave(card, previous);
  return settle(self, "ncclCommInitRankConfig", result);
}

halay_status communicator_open(communicator *self, const gpu *owner, process_set *set,
                               double timeout_seconds) {
  *self = (communicator){.set = set, .device = *owner->device, .timeout_seconds = timeout_seconds};
  self->device.on_fault = NULL;
  init_locks(self);
  nccl_id *id = calloc(1, sizeof *id);
  halay_status status = agree_on_outcome(self->set, prepare(self, owner->device, id));
  if (status == HALAY_OK) status = set_broadcast(self->set, id, sizeof *id, 0);
  if (status == HALAY_OK) status = connect_ranks(self, owner->device, id);
  set_free(self->set, id);
  if (set_is_broken(set)) communicator_abort(self);
  return status == HALAY_OK ? agree_on_outcome(self->set, start_watchdog(self)) : status;
}

void communicator_close(communicator *self) {
  pthread_mutex_lock(&self->lock);
  self->is_closing = true;
  pthread_cond_signal(&self->wake);
  pthread_mutex_unlock(&self->lock);
  if (self->has_watchdog) pthread_join(self->watchdog, NULL);
  if (self->comm && settle(self, "ncclCommFinalize", self->nccl.finalize(self->comm)) == HALAY_OK)
    self->nccl.destroy(self->comm);
  else
    communicator_abort(self);
  self->device.destroy_event(&self->device, self->watched);
  self->device.destroy_stream(&self->device, self->stream);
  pthread_cond_destroy(&self->wake);
  pthread_mutex_destroy(&self->lock);
}
