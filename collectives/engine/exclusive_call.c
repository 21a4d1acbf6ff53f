#include "collectives/engine/exclusive_call.h"

#include "collectives/engine/negotiation.h"
#include "collectives/engine/progress.h"
#include "core/util.h"

#include <stdlib.h>

/* Every exclusive call has this name, which no operation can have. Ranks that are in different
 * calls are therefore still granted together, and their call check reports the mismatch. */
static const char exclusive_call_name[] = "";

static halay_status submit_call(op_engine *self, process_set *set, const char *call,
                                const char *name, bool has_no_deadline) {
  TRY(comm_check(self->comm));
  TRY(handle_check_may_wait(NULL, call));
  if (atomic_exchange(&self->is_in_call, true))
    return FAIL(HALAY_ERROR_ORDER, "%s: another collective call is under way on this context",
                call);
  pthread_mutex_lock(&self->progress_lock);
  self->call_name = call;
  self->call = (halay_handle){.process_set = set,
                              .count = 1,
                              .specs = &self->call_spec,
                              .has_no_deadline = has_no_deadline};
  if (name) handle_set_name(&self->call, name);
  return engine_submit(self, &self->call, true);
}

static halay_status end_call(op_engine *self) {
  halay_status status = handle_outcome(&self->call);
  free(self->call.error);
  self->is_in_call = false;
  return status;
}

/* Returns true, holding the progress lock, once a call is granted. Returns false if this rank's
 * call has ended without that. */
static bool await_grant(op_engine *self) {
  for (;;) {
    engine_wait(self, &self->call);
    pthread_mutex_lock(&self->progress_lock);
    if (self->is_call_granted) break;
    pthread_mutex_unlock(&self->progress_lock);
    if (self->call.state == DONE) return false;
  }
  self->call_began_at = now_seconds();
  self->callers_waiter = engine_begin_blocking(self, self->call_name);
  if (self->gpu) gpu_switch_transport(self->gpu, self->gpu->transport);
  return true;
}

static void release_grant(op_engine *self) {
  *this_thread() = self->callers_waiter;
  double now = now_seconds();
  double seconds = now - self->call_began_at;
  engine_note_run(self, &self->call, self->call_began_at, now);
  self->op_history.communication_seconds += seconds;
  self->op_history.exclusive_call_seconds += seconds;
  self->is_call_granted = false;
  if (self->call.name) engine_finish(self, &self->call);
  if (comm_is_broken(self->comm))
    engine_fail_everything(self);
  else
    process_set_end_round(self->global_set);
  engine_unlock_progress(self);
}

static halay_status begin_call(op_engine *self, const char *call, bool has_no_deadline) {
  TRY(submit_call(self, self->global_set, call, exclusive_call_name, has_no_deadline));
  pthread_mutex_unlock(&self->progress_lock);
  if (!await_grant(self)) return end_call(self);
  this_thread()->has_no_deadline = has_no_deadline;
  return HALAY_OK;
}

halay_status engine_begin_exclusive_call(op_engine *self, const char *call) {
  return begin_call(self, call, false);
}

halay_status engine_begin_exclusive_call_without_deadline(op_engine *self, const char *call) {
  return begin_call(self, call, true);
}

halay_status engine_end_exclusive_call(op_engine *self, halay_status status) {
  /* The handle keeps the error text, because the callbacks that run now may change the thread's. */
  handle_note_failure(&self->call, status);
  release_grant(self);
  return end_call(self);
}

bool engine_has_joined_ranks(const op_engine *self) {
  return self->global_set->op_table.joined > 0;
}

static void set_member_state(process_set *set, member_state state) {
  set->member_state = state;
  engine_poll_process_set(set->engine, set);
}

/* A rank that leaves the global process set leaves all the others too. */
static void join_or_leave(op_engine *self, process_set *set, member_state state) {
  pthread_mutex_lock(&self->lock);
  set_member_state(set, state);
  if (set == self->global_set && state == MEMBER_LEFT)
    for (size_t i = 0; i < self->process_sets.count; i++)
      set_member_state(self->process_sets.items[i], MEMBER_LEFT);
  pthread_mutex_unlock(&self->lock);
  engine_admit(self);
  if (set->phase == PHASE_CLOSED) engine_finish(self, &self->call);
}

halay_status engine_join_or_leave(op_engine *self, process_set *set, member_state state,
                                  const char *call, halay_status (*serve)(void *argument),
                                  void *argument) {
  TRY(submit_call(self, set, call, NULL, state == MEMBER_LEFT));
  join_or_leave(self, set, state);
  pthread_mutex_unlock(&self->progress_lock);
  while (await_grant(self)) {
    serve(argument);
    release_grant(self);
  }
  return end_call(self);
}
