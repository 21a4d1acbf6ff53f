#include "collectives/engine/engine.h"

#include "collectives/mpi/lifetime.h"
#include "core/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void log_last_operations(void *argument) {
  op_engine *self = argument;
  char text[RING_TEXT_BYTES] = "";
  pthread_mutex_lock(&self->lock);
  op_history_describe_ring(&self->op_history, text);
  pthread_mutex_unlock(&self->lock);
  if (text[0])
    log_write(&self->settings->log, HALAY_LOG_ERROR,
              "the last operations of rank %d, oldest first:%s", self->comm->topology.rank, text);
}

halay_status engine_create(communicator *comm, const settings *chosen, gpu_context *gpu,
                           op_engine **result) {
  op_engine *made = *result = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the engine");
  *made = (op_engine){.comm = comm,
                      .settings = chosen,
                      .gpu = gpu,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .wake = PTHREAD_COND_INITIALIZER,
                      .may_have_thread = mpi_allows_threads(),
                      .progress_lock = PTHREAD_MUTEX_INITIALIZER,
                      .op_history.began_at = now_seconds(),
                      .call_spec.kind = OP_EXCLUSIVE_CALL};
  if (list_reserve(&made->process_sets) != HALAY_OK) return OUT_OF_MEMORY("the engine");
  halay_status status = process_set_create(made, comm, comm->topology.size, &made->global_set);
  list_append(&made->process_sets, made->global_set);
  if (status == HALAY_OK) engine_poll_process_set(made, made->global_set);
  comm->listener = made;
  comm->on_break = log_last_operations;
  return status;
}

void engine_destroy(op_engine *self) {
  if (!self) return;
  self->comm->on_break = NULL;
  list_clear(&self->process_sets, process_set_free);
  list_clear(&self->batch, NULL);
  timeline_free(&self->timeline);
  free(self->segments.data);
  free(self);
}

halay_status engine_bind_gpu(op_engine *self, int index) {
  gpu_context *made = NULL;
  if (self->gpu) return HALAY_OK;
  TRY(gpu_create(self->comm, self->settings, index, &made));
  gpu_attach(made);
  self->gpu = made;
  return HALAY_OK;
}

/* ---- Admitting handles. */

const char *engine_name_of(const op_engine *self, const halay_handle *handle) {
  return handle == &self->call ? self->call_name : handle->name;
}

void engine_poll_process_set(op_engine *self, process_set *set) {
  if (set->is_polled || set->phase == PHASE_CLOSED) return;
  set->is_polled = true;
  set->next_polled = self->first_polled;
  self->first_polled = set;
}

void engine_set_last_op(op_engine *self, const halay_handle *handle) {
  const char *name = engine_name_of(self, handle);
  self->last_op.step = self->step;
  *(char *)mempcpy(self->last_op.name, name, strnlen(name, sizeof self->last_op.name - 1)) = '\0';
  self->last_op.is_blocked = false;
}

void engine_admit(op_engine *self) {
  if (!self->has_submitted) return;
  pthread_mutex_lock(&self->lock);
  handle_queue arrivals = self->submitted;
  self->submitted = (handle_queue){0};
  self->has_submitted = false;
  pthread_mutex_unlock(&self->lock);
  engine_set_last_op(self, arrivals.last);
  wait_clock_tick(&self->clock);
  for (halay_handle *handle = NULL; (handle = queue_pop(&arrivals));) {
    handle->admitted = self->clock.waited;
    handle->older = self->newest;
    *(self->newest ? &self->newest->newer : &self->oldest) = handle;
    self->newest = handle;
    handle->process_set->outstanding++;
    engine_poll_process_set(self, handle->process_set);
    /* A join or a leave has no name, because the member's state announces it instead. */
    if (handle->name) queue_push(&handle->process_set->unannounced, handle);
  }
}

/* ---- Finishing handles. */

void engine_note_run(op_engine *self, halay_handle *handle, double began_at, double ended_at) {
  if (!self->timeline.is_on) return;
  const char *name = engine_name_of(self, handle);
  if (!handle->has_run) timeline_add_wait(&self->timeline, name, handle->submitted_at, began_at);
  timeline_add_run(&self->timeline, handle->specs[0].kind, name, began_at, ended_at);
  handle->has_run = true;
}

void engine_finish(op_engine *self, halay_handle *handle) {
  *(handle->older ? &handle->older->newer : &self->oldest) = handle->newer;
  *(handle->newer ? &handle->newer->older : &self->newest) = handle->older;
  handle->process_set->outstanding--;
  self->last_op.is_blocked = self->has_warned_of_deadlock = false;
  if (self->timeline.is_on && !handle->has_run) {
    double now = now_seconds();
    engine_note_run(self, handle, now, now);
  }
  if (handle == &self->call) {
    handle->process_set = NULL;
    handle->state = DONE;
  } else {
    queue_push(&self->finished, handle);
  }
}

static void complete(halay_handle *handle) {
  atomic_store_explicit(&handle->state, DONE, memory_order_release);
  handle_release(handle);
}

static void log_unreported_failure(op_engine *self, const halay_handle *handle) {
  char text[ERROR_TEXT_BYTES];
  snprintf(text, sizeof text, "an operation with no handle or callback failed: %s", handle->error);
  log_write(&self->settings->log, HALAY_LOG_WARNING, "%s", text);
  /* An operation that failed only because a rank has left gave the program no wrong result. */
  if (self->unreported_status != HALAY_OK || handle->is_abandoned) return;
  self->unreported_status = handle->status;
  memcpy(self->unreported_error, text, sizeof text);
}

bool engine_run_a_callback(op_engine *self) {
  if (!self->has_callbacks) return false;
  pthread_mutex_lock(&self->lock);
  halay_handle *handle = queue_pop(&self->with_callbacks);
  self->has_callbacks = self->with_callbacks.first != NULL;
  pthread_mutex_unlock(&self->lock);
  if (!handle) return false;
  handle_call_on_done(handle, handle_outcome(handle));
  complete(handle);
  return true;
}

void engine_unlock_progress(op_engine *self) {
  handle_queue silent = {0};
  if (self->finished.first) {
    pthread_mutex_lock(&self->lock);
    for (halay_handle *handle = NULL; (handle = queue_pop(&self->finished)); self->outstanding--) {
      HASH_DEL(handle->process_set->pending, handle);
      queue_push(handle->on_done ? &self->with_callbacks : &silent, handle);
    }
    self->has_callbacks = self->with_callbacks.first != NULL;
    pthread_mutex_unlock(&self->lock);
  }
  for (halay_handle *handle = NULL; (handle = queue_pop(&silent));) {
    bool has_no_owner = (handle->has_no_waiter || handle->owners == 1) &&
                        handle->specs[0].kind != OP_TASK && !handle->is_speculative;
    if (has_no_owner && handle->error && !handle->may_be_in_use)
      log_unreported_failure(self, handle);
    complete(handle);
  }
  pthread_mutex_unlock(&self->progress_lock);
  while (engine_run_a_callback(self)) continue;
}

void engine_fail_everything(op_engine *self) {
  timeline_salvage(&self->timeline, &self->settings->log);
  halay_status fault = comm_repeat_fault(self->comm);
  self->is_call_granted = false;
  while (self->oldest) {
    self->oldest->may_be_in_use = true;
    handle_note_failure(self->oldest, fault);
    engine_finish(self, self->oldest);
  }
}
