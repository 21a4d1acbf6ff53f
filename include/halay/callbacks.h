/* Callbacks in the manner of Horovod's: the training loop reports where it is, and each callback
 * acts, in the order they were added. */
#ifndef HALAY_CALLBACKS_H
#define HALAY_CALLBACKS_H

#include <halay/checkpoints.h>
#include <halay/logs.h>
#include <halay/outfeed.h>

typedef struct halay_callbacks halay_callbacks;

/* The caller owns the result, and may use it while the optimizer lives. The optimizer's checkpoints
 * hold the stock callbacks' state, and the logs of an epoch that is under way. */
HALAY_API halay_status halay_callbacks_create(halay_optimizer *optimizer,
                                              halay_callbacks **callbacks);
HALAY_API void halay_callbacks_destroy(halay_callbacks *callbacks);

/* ---- Hooks, for the loop to call. Epochs and batches count from 0, and a resumed run may start at
 * any. A hook is collective if one of its callbacks is. It stops at the first callback that fails,
 * and then counts as not called. A callback's own failure stays on its rank. `logs` may be NULL.
 * halay_on_train_end may come at any point. If a log file could not be written, it ends training
 * and then returns HALAY_ERROR_FILE. */

/* How long an epoch is; where ranks differ, the longest. Zero means unknown. */
typedef struct halay_loop {
  size_t size;
  int64_t steps_per_epoch; /* default: samples / batch_size, rounded down */
  int64_t samples;
  int64_t batch_size; /* over all ranks if `samples` is, and otherwise this rank's */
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

/* The training batch that comes next: after loading a checkpoint, the one to resume at. */
HALAY_API halay_status halay_callbacks_position(const halay_callbacks *callbacks, int64_t *epoch,
                                                int64_t *batch);

/* ---- Your own callback. Callbacks are added while no training is under way. */

/* Later releases add hooks, so ignore those you do not know. */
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
  size_t size; /* as the library has it; later releases add fields */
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

/* `release`, unless NULL, is given `user` when the callbacks are destroyed, but not if this call
 * fails. */
HALAY_API halay_status halay_callbacks_add(halay_callbacks *callbacks, halay_callback callback,
                                           void *user, void (*release)(void *user));

/* ---- Stock callbacks. Adding one never waits, and copies its strings and options. All ranks add
 * the first five, whose hooks are collective, in the same order. */

/* Calls halay_optimizer_broadcast once, as training first begins. */
HALAY_API halay_status halay_callbacks_add_broadcast(halay_callbacks *callbacks, int root);

/* Calls halay_logs_average as each epoch or evaluation ends. Of your own callbacks, only those
 * added later see the means. */
HALAY_API halay_status halay_callbacks_add_metric_average(halay_callbacks *callbacks);

/* As each epoch ends, takes the mean of a metric over the ranks. Once that has not
 * improved for `patience` epochs, halay_should_stop is true on all of them. */
typedef struct halay_early_stopping_options {
  size_t size;
  bool maximizes;
  int64_t patience; /* default: 1 */
  double min_delta; /* a smaller change is no improvement */
} halay_early_stopping_options;

#define HALAY_EARLY_STOPPING_DEFAULTS .size = sizeof(halay_early_stopping_options)

HALAY_API halay_status halay_callbacks_add_early_stopping(
    halay_callbacks *callbacks, const char *metric, const halay_early_stopping_options *options);

/* Always runs last. Calls halay_checkpoints_save_if_due after each batch; saves as
 * an epoch ends if the options give no interval; and as training ends saves anything new, and
 * waits. */
HALAY_API halay_status halay_callbacks_add_checkpoint(halay_callbacks *callbacks,
                                                      halay_checkpoints *checkpoints);

/* After each batch of training or evaluation, dequeues, and logs as `name` the mean of
 * all values over all ranks, if there are any. */
HALAY_API halay_status halay_callbacks_add_outfeed(halay_callbacks *callbacks, halay_outfeed *queue,
                                                   const char *name);

/* These three write on rank 0, and need only be added there. They give each metric's weighted mean
 * over the ranks that logged it, as the other callbacks leave it. No batch waits for them: the logs
 * travel in the next step. If all ranks call the hooks, these make halay_on_epoch_end and
 * halay_on_train_end collective.
 *
 * The bar goes to stderr, if that is a terminal, and a line with the logs follows each epoch. */
typedef struct halay_progress_options {
  size_t size;
  bool no_epoch_lines;
  int64_t epochs; /* to show; default: unknown */
} halay_progress_options;

#define HALAY_PROGRESS_DEFAULTS .size = sizeof(halay_progress_options)

HALAY_API halay_status halay_callbacks_add_progress(halay_callbacks *callbacks,
                                                    const halay_progress_options *options);

/* Record the logs as each epoch or evaluation ends, and unless `every_steps` is 0, those of a batch
 * that often. The CSV file is appended to, and the folder gets a new event file. */
HALAY_API halay_status halay_callbacks_add_csv_log(halay_callbacks *callbacks, const char *path,
                                                   int64_t every_steps);
HALAY_API halay_status halay_callbacks_add_tensorboard(halay_callbacks *callbacks,
                                                       const char *folder, int64_t every_steps);

/* Both rate callbacks set each group's rate to its base times a multiplier, and log group 0's rate
 * as "lr" when an epoch ends. A group's base is its rate as the first batch begins. `initial_lr`
 * replaces group 0's base, and the other groups keep their ratio to it. A run that starts at a
 * later batch gets the rates of an unbroken one.
 *
 * Where a warm-up and a schedule share an epoch, their multipliers are multiplied; two of one kind
 * are refused. halay_on_batch_begin gives HALAY_ERROR_ORDER if a callback is to set the rate of a
 * group that has a halay_schedule, or to overwrite a rate that the program set since the last step.
 */

typedef struct halay_lr_schedule_options {
  size_t size;
  /* The multiplier: give exactly one of these three. */
  double (*multiplier)(void *user, double epoch);
  double constant; /* the same in every epoch */
  double decay;    /* decay ^ (epoch - start_epoch) */
  void *user;
  double initial_lr;
  int64_t start_epoch;
  int64_t end_epoch; /* the first epoch that is left alone; default: none */
  bool every_batch;  /* follow fractional epochs, instead of one step per epoch */
  bool no_momentum_correction;
  int64_t steps_per_epoch; /* needed for every_batch; default: the loop's */
} halay_lr_schedule_options;

#define HALAY_LR_SCHEDULE_DEFAULTS .size = sizeof(halay_lr_schedule_options)

HALAY_API halay_status halay_callbacks_add_lr_schedule(halay_callbacks *callbacks,
                                                       const halay_lr_schedule_options *options);

/* Climbs in a straight line from base / start_divisor, and reaches base on its last batch. */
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
