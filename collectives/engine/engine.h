/* The engine agrees an order for all that a context communicates, and runs it in that order.
 *
 * Whichever thread waits for something drives it. While work is outstanding and nobody waits, a
 * thread of its own does; with no work, that thread sleeps until it is woken. */
#ifndef HALAY_COLLECTIVES_ENGINE_ENGINE_H
#define HALAY_COLLECTIVES_ENGINE_ENGINE_H

#include "collectives/engine/op_history.h"
#include "collectives/engine/process_set.h"
#include "collectives/engine/timeline.h"

#include <pthread.h>

struct op_engine {
  communicator *comm;
  const settings *settings;
  gpu_context *_Atomic gpu; /* NULL until there is one; the context frees it */
  process_set *global_set;
  _Atomic int64_t step; /* the one under way, from 1 */

  /* Guards the next group, and each team's pending names. It is never held for long. */
  pthread_mutex_t lock;
  handle_queue submitted, with_callbacks;
  _Atomic bool has_submitted, has_callbacks;
  size_t outstanding; /* without the call */
  int waiters;
  pthread_t thread;
  pthread_cond_t wake;
  _Atomic bool may_have_thread;
  bool has_thread, is_asleep, is_stopping;

  /* Whoever holds this is the driver, and owns the rest. A call holds it for its whole turn. */
  pthread_mutex_t progress_lock;
  list process_sets;
  process_set *first_polled; /* only these teams are polled, so idle ones cost nothing */
  size_t next_idle_poll;
  uint32_t process_sets_created;
  /* The first failure of an operation with no handle or callback, which the shutdown returns. */
  halay_status unreported_status;
  char unreported_error[ERROR_TEXT_BYTES];
  halay_handle *oldest, *newest;
  handle_queue finished;
  wait_clock clock;
  double next_stall_check;
  uint64_t greatest_timestamp;
  last_seen_op last_op;
  list batch;
  buffer segments;
  timeline timeline;
  op_history op_history; /* its ring is under the lock */

  /* The collective call under way; there is one at a time. */
  halay_handle call;
  op_spec call_spec;
  const char *call_name;
  _Atomic bool is_in_call, is_call_granted;
  double call_began_at;
  waiter callers_waiter;
  int last_to_join;
};

/* Local. On failure too, the result is for engine_destroy. */
halay_status engine_create(communicator *comm, const settings *chosen, gpu_context *gpu,
                           op_engine **result);
/* Local. Ends its thread, and fails what is outstanding if the set is broken. */
void engine_stop(op_engine *self);
/* Collective. Every team is closed, or has had no round. */
void engine_destroy(op_engine *self);

/* The engine becomes an owner of the handle, which has its team. `is_awaited` promises a wait at
 * once, which spares waking the thread. */
halay_status engine_submit(op_engine *self, halay_handle *handle, bool is_awaited);
/* Returns whether it is done. */
bool engine_poll(op_engine *self, halay_handle *handle);
void engine_wait(op_engine *self, halay_handle *handle);
/* The handle's status, with its text as the thread's last error. */
halay_status handle_outcome(const halay_handle *handle);

/* ---- In turn.c. A collective call, such as a step, takes a turn: between these two it has all
 * ranks' attention and the set to itself. The second takes and returns its status. */

halay_status engine_begin_exclusive_call(op_engine *self, const char *call);
halay_status engine_end_exclusive_call(op_engine *self, halay_status status);
/* For a call that ranks make once their work is done, while one of them may still be saving. The
 * wait for the turn, and the waits within it, warn but have no deadline. */
halay_status engine_begin_exclusive_call_without_deadline(op_engine *self, const char *call);

/* In a turn: whether some rank is only standing by. */
bool engine_has_joined_ranks(const op_engine *self);

/* Tells `which` that this rank has joined or left, and waits until all members have. A rank that
 * has left waits with no deadline. Meanwhile `serve` takes this rank's part in the others' turns;
 * its failures end the wait only if the set breaks. */
halay_status engine_join_or_leave(op_engine *self, process_set *which, member_state state,
                                  const char *call, halay_status (*serve)(void *argument),
                                  void *argument);

/* ---- For the driver. */

/* Local. Opens the GPU, as for gpu_create, unless the engine has one. */
halay_status engine_bind_gpu(op_engine *self, int index);
void engine_admit(op_engine *self);
/* Adds a batch or a turn to the timeline, if there is one. */
void engine_note_run(op_engine *self, halay_handle *handle, double began_at, double ended_at);
void engine_finish(op_engine *self, halay_handle *handle);
void engine_fail_everything(op_engine *self);
/* Lets go of the drive, and completes what has finished. */
void engine_unlock_progress(op_engine *self);
/* Before work that blocks: keeps the other teams negotiating. Returns what to put back afterwards.
 */
waiter engine_begin_blocking(op_engine *self, const char *what);
/* Drives, if nobody else does, as far as it goes without waiting. Returns whether anything moved.
 */
bool engine_try_progress(op_engine *self);
/* In stall.c. */
halay_status engine_check_stalls(op_engine *self);
/* In background.c. The lock is held. */
void engine_wake_thread(op_engine *self);

#endif
