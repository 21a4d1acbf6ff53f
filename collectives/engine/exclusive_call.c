/* Collective calls within the engine's order, and standing by while the other ranks make them. */
#include "collectives/engine/engine.h"

#include "core/util.h"

#include <stdlib.h>

/* Every call has this one name, which no operation can have. So ranks in different calls still
 * meet, and their headers then tell them. */
static const char turn_name[] = "";

static halay_status submit_call(op_engine *self, process_set *which, const char *call,
                                const char *name, bool has_no_deadline) {
  TRY(comm_check(self->comm));
  TRY(handle_check_may_wait(NULL, call));
  if (atomic_exchange(&self->is_in_call, true))
    return FAIL(HALAY_ERROR_ORDER, "%s: another collective call is under way on this context",
                call);
  pthread_mutex_lock(&self->drive);
  self->call_name = call;
  self->call = (halay_handle){.key = name ? name_key(name) : (named){0},
                              .process_set = which,
                              .count = 1,
                              .specs = &self->call_spec,
                              .has_no_deadline = has_no_deadline};
  return engine_submit(self, &self->call, true);
}

static halay_status end_call(op_engine *self) {
  halay_status status = handle_outcome(&self->call);
  free(self->call.error);
  self->is_in_call = false;
  return status;
}

/* Returns whether a turn has begun; otherwise the call is over. */
static bool await_turn(op_engine *self) {
  for (;;) {
    engine_wait(self, &self->call);
    pthread_mutex_lock(&self->drive);
    if (self->is_turn_granted) break;
    pthread_mutex_unlock(&self->drive);
    if (self->call.state == DONE) return false;
  }
  self->turn_began_at = now_seconds();
  self->callers_waiter = engine_begin_blocking(self, self->call_name);
  if (self->gpu) gpu_switch_transport(self->gpu, self->gpu->transport);
  return true;
}

static void leave_turn(op_engine *self) {
  *this_thread() = self->callers_waiter;
  double now = now_seconds();
  double seconds = now - self->turn_began_at;
  engine_note_run(self, &self->call, self->turn_began_at, now);
  self->op_history.communication_seconds += seconds;
  self->op_history.turn_seconds += seconds;
  self->is_turn_granted = false;
  if (self->call.key.name) engine_finish(self, &self->call);
  if (comm_is_broken(self->comm))
    engine_fail_everything(self);
  else
    process_set_settle(self->global_set);
  engine_stop_driving(self);
}

static halay_status begin_turn(op_engine *self, const char *call, bool has_no_deadline) {
  TRY(submit_call(self, self->global_set, call, turn_name, has_no_deadline));
  pthread_mutex_unlock(&self->drive);
  if (!await_turn(self)) return end_call(self);
  this_thread()->has_no_deadline = has_no_deadline;
  return HALAY_OK;
}

halay_status engine_begin_exclusive_call(op_engine *self, const char *call) {
  return begin_turn(self, call, false);
}

halay_status engine_begin_exclusive_call_without_deadline(op_engine *self, const char *call) {
  return begin_turn(self, call, true);
}

halay_status engine_end_exclusive_call(op_engine *self, halay_status status) {
  /* Callbacks may run now, and change the thread's error text. */
  handle_note_failure(&self->call, status);
  leave_turn(self);
  return end_call(self);
}

bool engine_has_joined_ranks(const op_engine *self) {
  return self->global_set->op_table.joined > 0;
}

static void mark_absent(process_set *which, presence absence) {
  which->presence = absence;
  which->is_closing = absence == LEFT;
  which->has_joined = absence == JOINED;
  process_set_activate(which);
}

/* Leaving the whole set is leaving them all. */
static void declare_absence(op_engine *self, process_set *which, presence absence) {
  pthread_mutex_lock(&self->lock);
  mark_absent(which, absence);
  if (which == self->global_set && absence == LEFT)
    for (size_t i = 0; i < self->process_sets.count; i++)
      mark_absent(self->process_sets.items[i], LEFT);
  pthread_mutex_unlock(&self->lock);
  engine_admit(self);
  if (which->phase == CLOSED) engine_finish(self, &self->call);
}

halay_status engine_stand_by(op_engine *self, process_set *which, presence absence,
                             const char *call, halay_status (*serve)(void *argument),
                             void *argument) {
  TRY(submit_call(self, which, call, NULL, absence == LEFT));
  declare_absence(self, which, absence);
  pthread_mutex_unlock(&self->drive);
  while (await_turn(self)) {
    serve(argument);
    leave_turn(self);
  }
  return end_call(self);
}
