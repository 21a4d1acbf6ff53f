#include "collectives/engine/progress.h"

#include "collectives/engine/negotiation.h"
#include "collectives/engine/run_queue.h"
#include "collectives/engine/stalls/deadlock.h"
#include "collectives/engine/stalls/stall.h"
#include "core/os/machine.h"
#include "core/os/threads.h"
#include "core/util.h"

#include <math.h>

static halay_status advance(op_engine *self, bool *moved) {
  if (comm_is_broken(self->comm)) return comm_repeat_fault(self->comm);
  TRY(engine_negotiate(self, moved));
  process_set *runnable = self->is_call_granted ? NULL : engine_next_runnable(self);
  if (runnable) TRY(process_set_run_next(runnable));
  *moved |= runnable != NULL;
  return wait_clock_tick(&self->clock) < self->next_stall_check ? HALAY_OK
                                                                : engine_check_stalls(self);
}

static bool try_progress(op_engine *self) {
  if (pthread_mutex_trylock(&self->progress_lock) != 0) return engine_run_a_callback(self);
  bool moved = false;
  engine_admit(self);
  if (advance(self, &moved) != HALAY_OK) engine_fail_everything(self);
  engine_unlock_progress(self);
  return moved;
}

/* ---- The background thread. It never spins, because it may share a core with the program. */

static const double shortest_nap_seconds = 30e-6;
static const double longest_nap_seconds = 1e-3;

static bool is_needed(const op_engine *self) { return self->outstanding > 0 && self->waiters == 0; }

/* Lets a program that is submitting one operation after another finish, so that the operations
 * fuse. */
static void wait_for_burst_to_end(op_engine *self) {
  double began_at = now_seconds();
  for (size_t seen = 0; is_needed(self) && seen != self->op_history.count &&
                        now_seconds() - began_at < longest_nap_seconds;) {
    seen = self->op_history.count;
    pthread_mutex_unlock(&self->lock);
    nap(shortest_nap_seconds + 2 * (now_seconds() - began_at));
    pthread_mutex_lock(&self->lock);
  }
}

static void *run_background_thread(void *argument) {
  op_engine *self = argument;
  pthread_setname_np(pthread_self(), "halay-engine");
  const gpu_context *adopted = NULL;
  this_thread()->is_background = true;
  machine_shorten_time_slice();
  wait_clock clock = {0};
  pthread_mutex_lock(&self->lock);
  while (!self->is_stopping) {
    if (!is_needed(self)) {
      self->is_asleep = true;
      pthread_cond_wait(&self->wake, &self->lock);
      wait_for_burst_to_end(self);
      clock = (wait_clock){0};
      continue;
    }
    self->is_asleep = false;
    pthread_mutex_unlock(&self->lock);
    if (adopted != self->gpu) {
      adopted = self->gpu;
      halay_status status = adopted->device->adopt_thread(adopted->device);
      if (status != HALAY_OK) comm_break_all(self->comm, status);
    }
    if (try_progress(self))
      clock = (wait_clock){0};
    else
      nap(fmin(shortest_nap_seconds + wait_clock_tick(&clock) / 20, longest_nap_seconds));
    pthread_mutex_lock(&self->lock);
    if (self->has_submitted) wait_for_burst_to_end(self);
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

/* `lock` must be held. If the thread cannot start, operations still run when waited for. */
static void wake_thread(op_engine *self) {
  if (!is_needed(self) || !self->may_have_thread || self->is_stopping) return;
  if (!self->has_thread)
    self->has_thread =
        start_thread_without_signals(&self->thread, run_background_thread, self) == 0;
  if (!self->has_thread) self->may_have_thread = false;
  if (self->is_asleep) pthread_cond_signal(&self->wake);
  self->is_asleep = false;
}

void engine_stop(op_engine *self) {
  pthread_mutex_lock(&self->lock);
  self->is_stopping = true;
  pthread_cond_signal(&self->wake);
  pthread_mutex_unlock(&self->lock);
  if (self->has_thread) pthread_join(self->thread, NULL);
  self->has_thread = false;
  if (comm_is_broken(self->comm)) try_progress(self);
}

/* ---- The program's threads. */

/* A thread counts as blocked once nothing has moved for this long. */
static const double blocked_seconds = 2;

static halay_status reserve_name(process_set *set, halay_handle *handle) {
  if (set->member_state == MEMBER_LEFT)
    return FAIL(HALAY_ERROR_ORDER,
                "'%s' comes too late: its process set is being removed or shut down", handle->name);
  if (set->member_state == MEMBER_JOINED)
    return FAIL(HALAY_ERROR_ORDER,
                "'%s' comes while this rank is in halay_join, where it gives zeros", handle->name);
  halay_handle *existing = NULL;
  HASH_FIND_BYHASHVALUE(hh, set->pending, handle->name, handle->name_length, handle->name_hash,
                        existing);
  if (existing)
    return FAIL(HALAY_ERROR_ORDER,
                "an operation named '%s' is already pending; wait for it, or use another name",
                handle->name);
  HASH_ADD_KEYPTR_BYHASHVALUE(hh, set->pending, handle->name, handle->name_length,
                              handle->name_hash, handle);
  return handle->hh.tbl ? HALAY_OK : OUT_OF_MEMORY("an operation's name");
}

halay_status engine_submit(op_engine *self, halay_handle *handle, bool is_awaited) {
  bool is_exclusive_call = handle == &self->call;
  if (self->timeline.is_on) handle->submitted_at = now_seconds();
  pthread_mutex_lock(&self->lock);
  halay_status status = is_exclusive_call ? HALAY_OK : reserve_name(handle->process_set, handle);
  if (status == HALAY_OK) {
    handle->owners++;
    self->outstanding += !is_exclusive_call;
    queue_push(&self->submitted, handle);
    atomic_store_explicit(&self->has_submitted, true, memory_order_release);
    op_history_note(&self->op_history, handle->specs[0].kind, engine_name_of(self, handle),
                    self->step);
    if (!is_awaited) wake_thread(self);
  }
  pthread_mutex_unlock(&self->lock);
  return status;
}

static bool is_done(const op_engine *self, const halay_handle *handle) {
  return handle->state == DONE || (handle == &self->call && self->is_call_granted) ||
         handle_is_in_on_done(handle);
}

bool engine_poll(op_engine *self, halay_handle *handle) {
  while (!is_done(self, handle) && !self->may_have_thread && try_progress(self)) continue;
  return is_done(self, handle);
}

static bool is_held_up_by(op_engine *self, const halay_handle *handle, const char *name) {
  if (!name || pthread_mutex_trylock(&self->progress_lock) != 0) return false;
  bool is_held_up = op_table_holds_up(&handle->process_set->op_table, name, handle);
  pthread_mutex_unlock(&self->progress_lock);
  return is_held_up;
}

void engine_wait(op_engine *self, halay_handle *handle) {
  engine_wait_unless_needed(self, handle, NULL);
}

bool engine_wait_unless_needed(op_engine *self, halay_handle *handle, const char *name) {
  if (is_done(self, handle)) return false;
  handle->is_speculative = false;
  double began_at = now_seconds();
  double paused_seconds = 0;
  pthread_mutex_lock(&self->lock);
  self->waiters++;
  pthread_mutex_unlock(&self->lock);
  for (wait_clock clock = {0}; !is_done(self, handle);) {
    if (try_progress(self)) {
      paused_seconds += clock.waited;
      clock = (wait_clock){0};
    } else if (is_held_up_by(self, handle, name)) {
      break;
    } else if (!is_done(self, handle) &&
               comm_back_off(self->comm, wait_clock_tick(&clock)) != HALAY_OK) {
      sched_yield(); /* the holder of the progress lock is about to fail this handle */
    }
    if (clock.waited > blocked_seconds) deadlock_note_blocked(self, handle);
    if (is_done(self, handle)) paused_seconds += clock.waited;
  }
  pthread_mutex_lock(&self->lock);
  self->waiters--;
  self->op_history.waiting_seconds += paused_seconds;
  self->op_history.blocked_seconds += now_seconds() - began_at;
  wake_thread(self);
  pthread_mutex_unlock(&self->lock);
  return !is_done(self, handle);
}
