#pragma once

#include "callbacks/logs.h"
#include "runtime/checkpoint/checkpoints.h"

#include <halay/callbacks.h>

typedef enum phase {
  BEFORE_TRAINING,
  BETWEEN_EPOCHS,
  BETWEEN_BATCHES,
  IN_BATCH,
  IN_EVAL,
  IN_EVAL_BATCH
} phase;

/* What the rate callbacks of one list share. */
typedef struct rate_control {
  list schedules; /* owned by halay_callbacks.entries */
  double *bases;  /* one for each group seen so far */
  size_t base_count;
  int first_ranks; /* the number of ranks that the run began with */
  bool has_seen_a_batch;
} rate_control;

typedef struct callback_entry {
  halay_callback callback;
  void *user;
  void (*release)(void *user);
} callback_entry;

struct halay_callbacks {
  list entries;
  phase phase, phase_before_eval;
  const char *running_hook; /* the name of the hook whose callbacks are running, or NULL */
  bool is_in_epoch, has_metric_average, has_log_writer;
  halay_event last_event; /* the event of the latest hook that succeeded */
  int64_t batch_before_eval;
  halay_logs spare_logs;
  size_t last_entries;

  /* The fields from here on are saved in checkpoints, or serve a resume. */
  int64_t next_epoch, next_batch;
  rate_control rates;
  json_t *builtin_states; /* the state of each built-in callback that has any, by name */
  /* batch_logs are the latest batch's. carried_logs are this rank's share of the logs from before a
   * resume, which are merged into the epoch's when it ends. A load stages them in loading_logs. */
  halay_logs batch_logs, carried_logs, loading_logs;
  bool is_interrupted; /* A stop cut this epoch short, so a resumed run will end it again. */
  bool is_resumed;     /* true from a load until training or a batch begins */
  tracked_state tracked;
};

/* Adds a callback that runs after all those of halay_callbacks_add, even ones added later. */
halay_status callbacks_add_last(halay_callbacks *callbacks, halay_callback callback, void *user);

/* Adds a callback whose `user` is a copy of `state`, and gives that copy unless `copy` is NULL. */
halay_status callbacks_add_builtin(halay_callbacks *callbacks, halay_callback callback,
                                   const void *state, size_t bytes, void **copy);
