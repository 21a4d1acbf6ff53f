/* The halay_on_* hooks, which check the order of the calls and run the callbacks. */
#include "callbacks/log_writer.h"
#include "core/sized_struct.h"

#include <inttypes.h>

static const struct {
  const char *name;
  phase from, to;
} hooks[] = {
    [HALAY_TRAIN_BEGIN] = {"halay_on_train_begin", BEFORE_TRAINING, BETWEEN_EPOCHS},
    [HALAY_EPOCH_BEGIN] = {"halay_on_epoch_begin", BETWEEN_EPOCHS, BETWEEN_BATCHES},
    [HALAY_BATCH_BEGIN] = {"halay_on_batch_begin", BETWEEN_BATCHES, IN_BATCH},
    [HALAY_BATCH_END] = {"halay_on_batch_end", IN_BATCH, BETWEEN_BATCHES},
    [HALAY_EPOCH_END] = {"halay_on_epoch_end", BETWEEN_BATCHES, BETWEEN_EPOCHS},
    [HALAY_TRAIN_END] = {"halay_on_train_end", BETWEEN_EPOCHS, BEFORE_TRAINING},
    [HALAY_EVAL_BEGIN] = {"halay_on_eval_begin", BETWEEN_EPOCHS, IN_EVAL},
    [HALAY_EVAL_BATCH_BEGIN] = {"halay_on_eval_batch_begin", IN_EVAL, IN_EVAL_BATCH},
    [HALAY_EVAL_BATCH_END] = {"halay_on_eval_batch_end", IN_EVAL_BATCH, IN_EVAL},
    [HALAY_EVAL_END] = {"halay_on_eval_end", IN_EVAL, IN_EVAL /* then phase_before_eval */},
};

static const char *const expected_next[] = {
    [BEFORE_TRAINING] = "halay_on_train_begin",
    [BETWEEN_EPOCHS] = "halay_on_epoch_begin or halay_on_train_end",
    [BETWEEN_BATCHES] = "halay_on_batch_begin or halay_on_epoch_end",
    [IN_BATCH] = "halay_on_batch_end",
    [IN_EVAL] = "halay_on_eval_batch_begin or halay_on_eval_end",
    [IN_EVAL_BATCH] = "halay_on_eval_batch_end",
};

static halay_status check_order(const halay_callbacks *callbacks, halay_hook hook) {
  if (callbacks->running_hook)
    return FAIL(HALAY_ERROR_ORDER, "%s was called from inside a callback", hooks[hook].name);
  if (hook == HALAY_BATCH_END && callbacks->phase == IN_BATCH && callbacks->is_resumed)
    return FAIL(
        HALAY_ERROR_ORDER,
        "%s is out of order: a load has replaced this batch, so next comes halay_on_epoch_begin",
        hooks[hook].name);
  bool stops_early = hook == HALAY_TRAIN_END && callbacks->phase != BEFORE_TRAINING;
  bool evaluates = hook == HALAY_EVAL_BEGIN && callbacks->phase < IN_BATCH;
  bool starts_again = callbacks->is_resumed && callbacks->phase != BEFORE_TRAINING &&
                      (hook == HALAY_TRAIN_BEGIN || hook == HALAY_EPOCH_BEGIN);
  if (callbacks->phase == hooks[hook].from || stops_early || evaluates || starts_again)
    return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER, "%s is out of order: next comes %s", hooks[hook].name,
              expected_next[callbacks->phase]);
}

static void advance_position(halay_callbacks *callbacks, const halay_event *event) {
  if (event->hook == HALAY_TRAIN_BEGIN && !callbacks->is_resumed) {
    callbacks->next_epoch = callbacks->next_batch = 0;
    json_object_clear(callbacks->builtin_states);
  }
  bool is_in_batch = event->hook == HALAY_BATCH_BEGIN || event->hook == HALAY_BATCH_END;
  if (is_in_batch || (event->hook == HALAY_EPOCH_BEGIN && event->epoch != callbacks->next_epoch)) {
    callbacks->next_epoch = event->epoch;
    callbacks->next_batch = event->batch + (event->hook == HALAY_BATCH_END);
  }
  if (event->hook == HALAY_TRAIN_END && callbacks->phase == IN_BATCH && !callbacks->is_resumed &&
      event->steps_taken != callbacks->last_event.steps_taken)
    callbacks->next_batch = callbacks->last_event.batch + 1;
  callbacks->is_interrupted = event->hook == HALAY_EPOCH_END && event->optimizer->stop.is_agreed &&
                              event->optimizer->checkpoints;
  if (event->hook != HALAY_EPOCH_END || callbacks->is_interrupted) return;
  callbacks->next_epoch = event->epoch + 1;
  callbacks->next_batch = 0;
}

static halay_status carry_logs(halay_callbacks *callbacks, const halay_event *event) {
  if (!event->optimizer->checkpoints ||
      (event->hook != HALAY_BATCH_END && event->hook != HALAY_EPOCH_END))
    return HALAY_OK;
  if (event->hook == HALAY_EPOCH_END) TRY(logs_merge(event->logs, &callbacks->carried_logs));
  if (callbacks->is_interrupted) return HALAY_OK;
  halay_logs_clear(&callbacks->batch_logs);
  if (event->hook == HALAY_BATCH_END) return logs_merge(&callbacks->batch_logs, event->logs);
  halay_logs_clear(&callbacks->carried_logs);
  return HALAY_OK;
}

halay_status halay_callbacks_position(const halay_callbacks *callbacks, int64_t *epoch,
                                      int64_t *batch) {
  REQUIRE(callbacks);
  REQUIRE(epoch);
  REQUIRE(batch);
  bool has_stepped =
      callbacks->phase == IN_BATCH && !callbacks->running_hook && !callbacks->is_resumed &&
      callbacks->last_event.optimizer->steps.taken != callbacks->last_event.steps_taken;
  *epoch = callbacks->next_epoch;
  *batch = callbacks->next_batch + has_stepped;
  return HALAY_OK;
}

static halay_status dispatch(halay_callbacks *callbacks, halay_hook hook, halay_event event,
                             halay_logs *logs) {
  TRY(check_order(callbacks, hook));
  if (event.epoch < 0 || event.batch < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: %" PRId64 " is negative; counting starts at 0",
                hooks[hook].name, event.epoch < 0 ? event.epoch : event.batch);
  halay_logs_clear(&callbacks->spare_logs);
  event.hook = hook;
  event.logs = logs ? logs : &callbacks->spare_logs;
  event.steps_taken = event.optimizer->steps.taken;
  advance_position(callbacks, &event);
  TRY(carry_logs(callbacks, &event));
  halay_status status = HALAY_OK;
  callbacks->running_hook = hooks[hook].name;
  for (size_t i = 0; i < callbacks->entries.count && status == HALAY_OK; i++) {
    const callback_entry *added = callbacks->entries.items[i];
    uint64_t failures = failure_count();
    status = added->callback(added->user, &event);
    if (status != HALAY_OK && failures == failure_count())
      halay_fail(status, "%s: callback %zu failed with status %d", hooks[hook].name, i,
                 (int)status);
  }
  callbacks->running_hook = NULL;
  TRY(status);
  callbacks->last_event = event;
  callbacks->is_resumed &= hook != HALAY_BATCH_BEGIN;
  callbacks->phase = hooks[hook].to;
  if (hook == HALAY_EPOCH_BEGIN || hook == HALAY_EPOCH_END || hook == HALAY_TRAIN_END)
    log_writers_set_in_epoch(callbacks, hook == HALAY_EPOCH_BEGIN);
  return HALAY_OK;
}

halay_status halay_on_train_begin(halay_callbacks *callbacks, const halay_loop *loop) {
  REQUIRE(callbacks);
  halay_loop given;
  TRY(sized_struct_read("halay_loop", loop, &given, sizeof given));
  if (given.steps_per_epoch < 0 || given.samples < 0 || given.batch_size < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: a count in halay_loop is negative", __func__);
  halay_event event = callbacks->last_event;
  event.epoch = event.batch = 0;
  event.steps_per_epoch = given.steps_per_epoch;
  if (event.steps_per_epoch == 0 && given.batch_size > 0)
    event.steps_per_epoch = given.samples / given.batch_size;
  TRY(dispatch(callbacks, HALAY_TRAIN_BEGIN, event, NULL));
  callbacks->is_resumed = false;
  return HALAY_OK;
}

halay_status halay_on_epoch_begin(halay_callbacks *callbacks, int64_t epoch) {
  REQUIRE(callbacks);
  halay_event event = callbacks->last_event;
  event.epoch = epoch;
  event.batch = 0;
  return dispatch(callbacks, HALAY_EPOCH_BEGIN, event, NULL);
}

halay_status halay_on_batch_begin(halay_callbacks *callbacks, int64_t batch) {
  REQUIRE(callbacks);
  halay_event event = callbacks->last_event;
  event.batch = batch;
  return dispatch(callbacks, HALAY_BATCH_BEGIN, event, NULL);
}

halay_status halay_on_batch_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  return dispatch(callbacks, HALAY_BATCH_END, callbacks->last_event, logs);
}

halay_status halay_on_epoch_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  return dispatch(callbacks, HALAY_EPOCH_END, callbacks->last_event, logs);
}

halay_status halay_on_train_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  TRY(dispatch(callbacks, HALAY_TRAIN_END, callbacks->last_event, logs));
  return log_writers_finish(callbacks->last_event.optimizer);
}

halay_status halay_on_eval_begin(halay_callbacks *callbacks) {
  REQUIRE(callbacks);
  phase before = callbacks->phase;
  TRY(dispatch(callbacks, HALAY_EVAL_BEGIN, callbacks->last_event, NULL));
  callbacks->phase_before_eval = before;
  callbacks->batch_before_eval = callbacks->last_event.batch;
  return HALAY_OK;
}

halay_status halay_on_eval_batch_begin(halay_callbacks *callbacks, int64_t batch) {
  REQUIRE(callbacks);
  halay_event event = callbacks->last_event;
  event.batch = batch;
  return dispatch(callbacks, HALAY_EVAL_BATCH_BEGIN, event, NULL);
}

halay_status halay_on_eval_batch_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  return dispatch(callbacks, HALAY_EVAL_BATCH_END, callbacks->last_event, logs);
}

halay_status halay_on_eval_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  TRY(dispatch(callbacks, HALAY_EVAL_END, callbacks->last_event, logs));
  callbacks->phase = callbacks->phase_before_eval;
  callbacks->last_event.batch = callbacks->batch_before_eval;
  return HALAY_OK;
}
