/* The thread that drives the engine while work is outstanding and nobody waits. It never spins,
 * since it may share a core with the program. */
#include "collectives/engine/engine.h"

#include "core/os/machine.h"
#include "core/os/threads.h"
#include "core/util.h"

#include <math.h>

static const double shortest_nap_seconds = 30e-6;
static const double longest_nap_seconds = 1e-3;

static bool is_needed(const op_engine *self) { return self->outstanding > 0 && self->waiters == 0; }

/* A program that is submitting one operation after another is left to finish, so that they fuse. */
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
  machine_ask_for_short_turns();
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
    if (engine_try_progress(self))
      clock = (wait_clock){0};
    else
      nap(fmin(shortest_nap_seconds + wait_clock_tick(&clock) / 20, longest_nap_seconds));
    pthread_mutex_lock(&self->lock);
    if (self->has_submitted) wait_for_burst_to_end(self);
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

/* Without the thread, work still gets done when it is waited for. */
void engine_wake_thread(op_engine *self) {
  if (!is_needed(self) || !self->may_have_thread || self->is_stopping) return;
  if (!self->has_thread)
    self->has_thread = start_quiet_thread(&self->thread, run_background_thread, self) == 0;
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
  if (comm_is_broken(self->comm)) engine_try_progress(self);
}
