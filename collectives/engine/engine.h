/* The engine puts all of a context's communication into one order that every rank agrees on, and
 * runs it in that order. An operation is submitted (progress.h), negotiated (negotiation.h) and run
 * (run_queue.h). This file has the state that those parts share, and tracks the handles. */
#pragma once

#include "collectives/engine/op_history.h"
#include "collectives/engine/process_set.h"
#include "collectives/engine/timeline.h"

struct op_engine {
  communicator *comm;
  const settings *settings;
  gpu_context *_Atomic gpu; /* NULL until there is one; the context frees it */
  process_set *global_set;
  _Atomic int64_t step; /* the step under way, counted from 1; 0 if there is no optimizer */

  /* Guards the next group of fields and each process set's pending names. It is never held for
   * long. */
  pthread_mutex_t lock;
  handle_queue submitted, with_callbacks;
  _Atomic bool has_submitted, has_callbacks;
  size_t outstanding; /* operations, not counting the exclusive call */
  int waiters;
  pthread_t thread;
  pthread_cond_t wake;
  _Atomic bool may_have_thread;
  bool has_thread, is_asleep, is_stopping;

  /* Only the holder of this lock negotiates, runs operations or touches the fields below. */
  pthread_mutex_t progress_lock;
  list process_sets;
  process_set *first_polled; /* idle process sets are not in this list, so they cost nothing */
  size_t next_idle_poll;
  uint32_t process_sets_created;
  /* The first failure of an operation with no handle or callback, which halay_shutdown returns. */
  halay_status unreported_status;
  char unreported_error[ERROR_TEXT_BYTES];
  halay_handle *oldest, *newest; /* the ends of the list of admitted, unfinished handles */
  handle_queue finished;
  wait_clock clock;
  double next_stall_check;
  uint64_t greatest_timestamp;
  last_seen_op last_op;
  bool must_announce_block; /* last_op.is_blocked has been set since the last global round began */
  bool has_warned_of_deadlock;
  list batch;      /* this rank's handle for each of the items that are being run together */
  buffer segments; /* those items' tensors */
  timeline timeline;
  op_history op_history; /* its ring is guarded by `lock` */

  /* The exclusive call under way. There is only one at a time. */
  halay_handle call;
  op_spec call_spec;
  const char *call_name;
  _Atomic bool is_in_call, is_call_granted;
  double call_began_at;
  waiter callers_waiter;
  int last_to_join;
};

/* Local. After a failure too, the result must go to engine_destroy. */
halay_status engine_create(communicator *comm, const settings *chosen, gpu_context *gpu,
                           op_engine **result);
/* Collective. Every process set must be closed, or have had no round. */
void engine_destroy(op_engine *self);

/* The operation's name, or the public function's name if the handle is the exclusive call. */
const char *engine_name_of(const op_engine *self, const halay_handle *handle);
/* Runs the callback of one finished handle. Returns false if no handle is waiting for that. */
bool engine_run_a_callback(op_engine *self);

/* ---- These need the progress lock. */

/* Local. Opens the GPU as gpu_create does, unless the engine has one. */
halay_status engine_bind_gpu(op_engine *self, int index);
/* Has the engine poll the process set until it is idle again. */
void engine_poll_process_set(op_engine *self, process_set *set);
/* Chooses the operation that this rank's next rounds tell the other ranks of. */
void engine_set_last_op(op_engine *self, const halay_handle *handle);
/* Hands the newly submitted handles to their process sets. */
void engine_admit(op_engine *self);
/* Adds a run of the handle to the timeline, if one is being recorded. */
void engine_note_run(op_engine *self, halay_handle *handle, double began_at, double ended_at);
/* The program sees a finished handle as done only after engine_unlock_progress. */
void engine_finish(op_engine *self, halay_handle *handle);
/* Finishes every admitted handle with the error that broke the communicator. */
void engine_fail_everything(op_engine *self);
/* Releases the progress lock, completes the finished handles and runs their callbacks. */
void engine_unlock_progress(op_engine *self);
