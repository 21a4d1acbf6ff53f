/* The list of callbacks, and the hooks that run it. */
#include "callbacks/callbacks.h"

#include "core/sized_struct.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct entry {
  halay_callback callback;
  void *user;
  void (*release)(void *user);
} entry;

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
};

static const char *const expected_next[] = {
    [BEFORE_TRAINING] = "halay_on_train_begin",
    [BETWEEN_EPOCHS] = "halay_on_epoch_begin or halay_on_train_end",
    [BETWEEN_BATCHES] = "halay_on_batch_begin or halay_on_epoch_end",
    [IN_BATCH] = "halay_on_batch_end",
};

halay_status halay_callbacks_create(halay_optimizer *optimizer, halay_callbacks **callbacks) {
  REQUIRE(callbacks);
  *callbacks = NULL;
  REQUIRE(optimizer);
  halay_callbacks *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("callbacks");
  made->where =
      (halay_event){.context = halay_optimizer_context(optimizer), .optimizer = optimizer};
  halay_status status = halay_logs_create(&made->spare_logs);
  if (status == HALAY_OK)
    *callbacks = made;
  else
    free(made);
  return status;
}

static void free_entry(void *item) {
  entry *added = item;
  if (added->release) added->release(added->user);
  free(added);
}

void halay_callbacks_destroy(halay_callbacks *callbacks) {
  if (!callbacks) return;
  list_clear(&callbacks->entries, free_entry);
  list_clear(&callbacks->rates.schedules, NULL);
  free(callbacks->rates.bases);
  halay_logs_destroy(callbacks->spare_logs);
  free(callbacks);
}

halay_status halay_callbacks_add(halay_callbacks *callbacks, halay_callback callback, void *user,
                                 void (*release)(void *user)) {
  REQUIRE(callbacks);
  REQUIRE(callback);
  if (callbacks->phase != BEFORE_TRAINING || callbacks->is_dispatching)
    return FAIL(HALAY_ERROR_ORDER, "callbacks must be added before halay_on_train_begin");
  TRY(list_reserve(&callbacks->entries));
  entry *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a callback");
  *made = (entry){callback, user, release};
  return list_append(&callbacks->entries, made);
}

halay_status callbacks_add_stock(halay_callbacks *callbacks, halay_callback callback,
                                 const void *state, size_t bytes, void **copy) {
  void *made = malloc(bytes);
  if (!made) return OUT_OF_MEMORY("a callback");
  memcpy(made, state, bytes);
  halay_status status = halay_callbacks_add(callbacks, callback, made, free);
  if (status != HALAY_OK)
    free(made);
  else if (copy)
    *copy = made;
  return status;
}

static halay_status check_order(const halay_callbacks *callbacks, halay_hook hook) {
  if (callbacks->is_dispatching)
    return FAIL(HALAY_ERROR_ORDER, "%s was called from inside a callback", hooks[hook].name);
  bool stops_early = hook == HALAY_TRAIN_END && callbacks->phase != BEFORE_TRAINING;
  if (callbacks->phase == hooks[hook].from || stops_early) return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER, "%s is out of order: next comes %s", hooks[hook].name,
              expected_next[callbacks->phase]);
}

static halay_status dispatch(halay_callbacks *callbacks, halay_hook hook, halay_event event,
                             halay_logs *logs) {
  TRY(check_order(callbacks, hook));
  if (event.epoch < 0 || event.batch < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: %" PRId64 " is negative; counting starts at 0",
                hooks[hook].name, event.epoch < 0 ? event.epoch : event.batch);
  halay_logs_clear(callbacks->spare_logs);
  event.hook = hook;
  event.logs = logs ? logs : callbacks->spare_logs;
  halay_status status = HALAY_OK;
  callbacks->is_dispatching = true;
  for (size_t i = 0; i < callbacks->entries.count && status == HALAY_OK; i++) {
    const entry *added = callbacks->entries.items[i];
    uint64_t failures = failure_count();
    status = added->callback(added->user, &event);
    if (status != HALAY_OK && failures == failure_count())
      halay_fail(status, "%s: callback %zu failed with status %d", hooks[hook].name, i,
                 (int)status);
  }
  callbacks->is_dispatching = false;
  TRY(status);
  callbacks->where = event;
  callbacks->phase = hooks[hook].to;
  return HALAY_OK;
}

halay_status halay_on_train_begin(halay_callbacks *callbacks, const halay_loop *loop) {
  REQUIRE(callbacks);
  halay_loop given;
  TRY(sized_struct_read("halay_loop", loop, &given, sizeof given));
  if (given.steps_per_epoch < 0 || given.samples < 0 || given.batch_size < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: a count in halay_loop is negative", __func__);
  halay_event event = callbacks->where;
  event.epoch = event.batch = 0;
  event.steps_per_epoch = given.steps_per_epoch;
  if (event.steps_per_epoch == 0 && given.batch_size > 0)
    event.steps_per_epoch = given.samples / given.batch_size;
  return dispatch(callbacks, HALAY_TRAIN_BEGIN, event, NULL);
}

halay_status halay_on_epoch_begin(halay_callbacks *callbacks, int64_t epoch) {
  REQUIRE(callbacks);
  halay_event event = callbacks->where;
  event.epoch = epoch;
  event.batch = 0;
  return dispatch(callbacks, HALAY_EPOCH_BEGIN, event, NULL);
}

halay_status halay_on_batch_begin(halay_callbacks *callbacks, int64_t batch) {
  REQUIRE(callbacks);
  halay_event event = callbacks->where;
  event.batch = batch;
  return dispatch(callbacks, HALAY_BATCH_BEGIN, event, NULL);
}

halay_status halay_on_batch_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  return dispatch(callbacks, HALAY_BATCH_END, callbacks->where, logs);
}

halay_status halay_on_epoch_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  return dispatch(callbacks, HALAY_EPOCH_END, callbacks->where, logs);
}

halay_status halay_on_train_end(halay_callbacks *callbacks, halay_logs *logs) {
  REQUIRE(callbacks);
  return dispatch(callbacks, HALAY_TRAIN_END, callbacks->where, logs);
}
