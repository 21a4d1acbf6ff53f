/* Callbacks, like Horovod's for Keras. The training loop calls a hook at each point of training,
 * and the hook runs the callbacks in the order in which they were added. */
#ifndef HALAY_CALLBACKS_H
#define HALAY_CALLBACKS_H

#include <halay/checkpoints.h>
#include <halay/logs.h>
#include <halay/outfeed.h>

typedef struct halay_callbacks halay_callbacks;

/* The caller owns the list, and may use it while the optimizer exists. The optimizer's checkpoints
 * save the built-in callbacks' state and the logs of an unfinished epoch. */
HALAY_API halay_status halay_callbacks_create(halay_optimizer *optimizer,
                                              halay_callbacks **callbacks);
HALAY_API void halay_callbacks_destroy(halay_callbacks *callbacks);

/* ---- Hooks, which the loop calls. Epochs and batches count from 0, and a resumed run may start at
 * any of them. `logs` may be NULL. A hook is collective if one of its callbacks is. If a callback
 * fails, the hook stops, returns the error on this rank only, and counts as not called.
 *
 * You may call halay_on_train_end at any point. If a log file could not be written, that hook still
 * ends training, and then returns HALAY_ERROR_FILE. */

/* The length of an epoch. If ranks differ, give the longest. A field of 0 means unknown. */
typedef struct halay_loop {
  size_t size;
  int64_t steps_per_epoch; /* default: samples / batch_size, rounded down */
  int64_t samples;
  int64_t batch_size; /* global if `samples` counts all ranks; otherwise this rank's */
} halay_loop;

#define HALAY_LOOP_DEFAULTS .size = sizeof(halay_loop)

HALAY_API halay_status halay_on_train_begin(halay_callbacks *callbacks, const halay_loop *loop);
HALAY_API halay_status halay_on_epoch_begin(halay_callbacks *callbacks, int64_t epoch);
HALAY_API halay_status halay_on_batch_begin(halay_callbacks *callbacks, int64_t batch);
HALAY_API halay_status halay_on_batch_end(halay_callbacks *callbacks, halay_logs *logs);
HALAY_API halay_status halay_on_epoch_end(halay_callbacks *callbacks, halay_logs *logs);
HALAY_API halay_status halay_on_train_end(halay_callbacks *callbacks, halay_logs *logs);

/* An evaluation may come at any point outside a batch, also outside training. */
HALAY_API halay_status halay_on_eval_begin(halay_callbacks *callbacks);
HALAY_API halay_status halay_on_eval_batch_begin(halay_callbacks *callbacks, int64_t batch);
HALAY_API halay_status halay_on_eval_batch_end(halay_callbacks *callbacks, halay_logs *logs);
HALAY_API halay_status halay_on_eval_end(halay_callbacks *callbacks, halay_logs *logs);

/* Gives the next training batch. After loading a checkpoint, resume the loop at that batch. */
HALAY_API halay_status halay_callbacks_position(const halay_callbacks *callbacks, int64_t *epoch,
                                                int64_t *batch);

/* ---- Your own callback. No callback can be added while training is under way. */

/* Later releases may add hooks, so a callback must ignore the hooks that it does not know. */
typedef enum halay_hook {
  HALAY_TRAIN_BEGIN = 0,
  HALAY_EPOCH_BEGIN = 1,
  HALAY_BATCH_BEGIN = 2,
  HALAY_BATCH_END = 3,
  HALAY_EPOCH_END = 4,
  HALAY_TRAIN_END = 5,
  HALAY_EVAL_BEGIN = 6,
  HALAY_EVAL_BATCH_BEGIN = 7,
  HALAY_EVAL_BATCH_END = 8,
  HALAY_EVAL_END = 9
} halay_hook;

typedef struct halay_event {
  size_t size; /* the library's sizeof; later releases may add fields */
  halay_hook hook;
  halay_context *context;
  halay_optimizer *optimizer;
  int64_t epoch;
  int64_t batch;
  int64_t steps_per_epoch; /* the loop's; 0 if unknown */
  halay_logs *logs;        /* never NULL */
  int64_t steps_taken;     /* as halay_optimizer_steps_taken */
} halay_event;

typedef halay_status (*halay_callback)(void *user, const halay_event *event);

/* halay_callbacks_destroy calls `release(user)`, unless `release` is NULL or this call failed. */
HALAY_API halay_status halay_callbacks_add(halay_callbacks *callbacks, halay_callback callback,
                                           void *user, void (*release)(void *user));

/* ---- Built-in callbacks. Adding one never waits, and copies its strings and options. The
 * broadcast, metric average, early stopping, checkpoint and outfeed callbacks are collective, so
 * all ranks must add them in the same order. */

/* Calls halay_optimizer_broadcast the first time that training begins. */
HALAY_API halay_status halay_callbacks_add_broadcast(halay_callbacks *callbacks, int root);

/* Calls halay_logs_average when an epoch or an evaluation ends. Your own callbacks see the means
 * only if you add them after this one. */
HALAY_API halay_status halay_callbacks_add_metric_average(halay_callbacks *callbacks);

/* Early stopping averages a metric over the ranks at the end of each epoch. Once that mean has not
 * improved for `patience` epochs, halay_should_stop is true on all ranks. */
typedef struct halay_early_stopping_options {
  size_t size;
  bool maximizes;
  int64_t patience; /* default: 1 */
  double min_delta; /* a smaller change is no improvement */
} halay_early_stopping_options;

#define HALAY_EARLY_STOPPING_DEFAULTS .size = sizeof(halay_early_stopping_options)

HALAY_API halay_status halay_callbacks_add_early_stopping(
    halay_callbacks *callbacks, const char *metric, const halay_early_stopping_options *options);

/* This callback runs after all others. It calls halay_checkpoints_save_if_due after each batch, and
 * saves after each epoch if the options give no interval. When training ends, it saves any unsaved
 * progress and waits for the write. */
HALAY_API halay_status halay_callbacks_add_checkpoint(halay_callbacks *callbacks,
                                                      halay_checkpoints *checkpoints);

/* Dequeues the records after each batch of training or evaluation. If there are any, it logs the
 * mean of all their values, over all ranks, as `name`. */
HALAY_API halay_status halay_callbacks_add_outfeed(halay_callbacks *callbacks, halay_outfeed *queue,
                                                   const char *name);

/* The progress display, the CSV log and TensorBoard write on rank 0, and need to be added only
 * there. They write each metric's weighted mean over the ranks that logged it, after the other
 * callbacks have run. A batch's hooks do not wait, because the logs travel with the next step. If
 * all ranks call the hooks, halay_on_epoch_end and halay_on_train_end become collective.
 *
 * The progress display draws a bar if stderr is a terminal, and prints each epoch's logs. */
typedef struct halay_progress_options {
  size_t size;
  bool no_epoch_lines;
  int64_t epochs; /* the total to display; default: unknown */
} halay_progress_options;

#define HALAY_PROGRESS_DEFAULTS .size = sizeof(halay_progress_options)

HALAY_API halay_status halay_callbacks_add_progress(halay_callbacks *callbacks,
                                                    const halay_progress_options *options);

/* Both callbacks record the logs when an epoch or an evaluation ends, and a batch's logs every
 * `every_steps` steps unless that is 0. The CSV log appends to its file. TensorBoard creates a new
 * event file in the folder. */
HALAY_API halay_status halay_callbacks_add_csv_log(halay_callbacks *callbacks, const char *path,
                                                   int64_t every_steps);
HALAY_API halay_status halay_callbacks_add_tensorboard(halay_callbacks *callbacks,
                                                       const char *folder, int64_t every_steps);

/* The two learning-rate callbacks set each group's rate to its base rate times a multiplier, and
 * log group 0's rate as "lr" when an epoch ends. A group's base is its rate when the first batch
 * begins. `initial_lr` replaces group 0's base, and the other groups keep their ratio to group 0. A
 * run that starts at a later batch gets the rates of an uninterrupted run.
 *
 * Where a warm-up and a schedule share an epoch, their multipliers are multiplied. Two warm-ups or
 * two schedules may not share an epoch. halay_on_batch_begin gives HALAY_ERROR_ORDER if a callback
 * would set the rate of a group that has a halay_schedule, or would overwrite a rate that the
 * program has set since the last step. */

typedef struct halay_lr_schedule_options {
  size_t size;
  /* Give exactly one of `multiplier`, `constant` and `decay`. */
  double (*multiplier)(void *user, double epoch);
  double constant; /* the same in every epoch */
  double decay;    /* decay ^ (epoch - start_epoch) */
  void *user;
  double initial_lr;
  int64_t start_epoch;
  int64_t end_epoch; /* the first epoch after the schedule; default: no end */
  bool every_batch;  /* change the rate at every batch, not once an epoch */
  bool no_momentum_correction;
  int64_t steps_per_epoch; /* needed for every_batch; default: the loop's */
} halay_lr_schedule_options;

#define HALAY_LR_SCHEDULE_DEFAULTS .size = sizeof(halay_lr_schedule_options)

HALAY_API halay_status halay_callbacks_add_lr_schedule(halay_callbacks *callbacks,
                                                       const halay_lr_schedule_options *options);

/* A warm-up raises the rate linearly from base / start_divisor, to reach base on its last batch. */
typedef struct halay_lr_warmup_options {
  size_t size;
  double start_divisor; /* default: the number of ranks that the run began with */
  double initial_lr;
  bool no_momentum_correction;
  bool verbose;            /* rank 0 logs the final rate */
  int64_t steps_per_epoch; /* default: the loop's */
} halay_lr_warmup_options;

#define HALAY_LR_WARMUP_DEFAULTS .size = sizeof(halay_lr_warmup_options)

/* `epochs` may be fractional, or 0 for no warm-up. Horovod uses 5. */
HALAY_API halay_status halay_callbacks_add_lr_warmup(halay_callbacks *callbacks, double epochs,
                                                     const halay_lr_warmup_options *options);

#endif
