/* Creating and destroying a callback list, and its state in checkpoints. */
#include "callbacks/log_writer.h"

#include <stdio.h>
#include <stdlib.h>

static json_t *save_per_rank(const void *argument) {
  const halay_callbacks *self = argument;
  halay_logs all = {0};
  bool is_merged = logs_merge(&all, &self->batch_logs) == HALAY_OK &&
                   logs_merge(&all, &self->carried_logs) == HALAY_OK;
  json_t *saved = is_merged ? logs_save(&all) : NULL;
  halay_logs_clear(&all);
  return saved;
}

/* Every rank takes an equal share of all ranks' saved logs, so a mean over the ranks counts them
 * once. */
static halay_status stage_logs(halay_callbacks *self, json_t *by_rank) {
  halay_logs_clear(&self->loading_logs);
  for (size_t rank = 0; rank < json_array_size(by_rank); rank++)
    TRY(logs_restore(&self->loading_logs, json_array_get(by_rank, rank),
                     1.0 / halay_size(self->last_event.context)));
  return HALAY_OK;
}

static json_t *save(const void *argument) {
  const halay_callbacks *self = argument;
  int64_t epoch = 0;
  int64_t batch = 0;
  halay_callbacks_position(self, &epoch, &batch);
  json_t *bases = json_array();
  for (size_t i = 0; i < self->rates.base_count; i++)
    bases = json_with_item(bases, json_real(self->rates.bases[i]));
  return json_pack("{sI sI si so so}", "epoch", (json_int_t)epoch, "batch", (json_int_t)batch,
                   "first_ranks", self->rates.first_ranks, "base_rates", bases, "notes",
                   json_deep_copy(self->builtin_states));
}

static halay_status restore(void *argument, json_t *saved, bool applies) {
  halay_callbacks *self = argument;
  json_int_t epoch = 0;
  json_int_t batch = 0;
  int first_ranks = 0;
  json_t *bases = NULL;
  json_t *builtin_states = NULL;
  TRY(json_take(saved, "{sI sI si so so}", "epoch", &epoch, "batch", &batch, "first_ranks",
                &first_ranks, "base_rates", &bases, "notes", &builtin_states));
  size_t count = json_array_size(bases);
  size_t groups = self->last_event.optimizer->model.groups.count;
  if (epoch < 0 || batch < 0 || first_ranks < 1 || count > groups ||
      !json_is_object(builtin_states))
    return FAIL(HALAY_ERROR_FILE, "their state does not fit this optimizer");
  if (!applies) {
    double *room = realloc(self->rates.bases, groups * sizeof *room);
    if (!room) return OUT_OF_MEMORY("base rates");
    self->rates.bases = room;
    return stage_logs(self, json_object_get(saved, "by_rank"));
  }
  for (size_t i = 0; i < count; i++)
    self->rates.bases[i] = json_number_value(json_array_get(bases, i));
  self->rates.base_count = count;
  self->rates.has_seen_a_batch = count > 0;
  self->rates.first_ranks = first_ranks;
  self->next_epoch = epoch;
  self->next_batch = batch;
  json_decref(self->builtin_states);
  self->builtin_states = json_incref(builtin_states);
  halay_logs_clear(&self->batch_logs);
  halay_logs_clear(&self->carried_logs);
  self->carried_logs = self->loading_logs;
  self->loading_logs = (halay_logs){0};
  self->is_resumed = true;
  return HALAY_OK;
}

static halay_status set_up(halay_callbacks *self, halay_optimizer *optimizer) {
  self->last_event = (halay_event){
      .size = sizeof(halay_event), .context = optimizer->context, .optimizer = optimizer};
  self->rates.first_ranks = halay_size(optimizer->context);
  self->builtin_states = json_object();
  if (!self->builtin_states) return OUT_OF_MEMORY("callbacks");
  TRY(callbacks_add_last(self, log_writers_queue_logs, self));
  char name[32] = "callbacks";
  for (int number = 2; checkpoints_tracks(optimizer, name); number++)
    snprintf(name, sizeof name, "callbacks %d", number);
  tracked_state methods = {self, save, save_per_rank, .restore = restore};
  return checkpoints_track(optimizer, "", name, methods, &self->tracked);
}

halay_status halay_callbacks_create(halay_optimizer *optimizer, halay_callbacks **callbacks) {
  REQUIRE(callbacks);
  *callbacks = NULL;
  REQUIRE(optimizer);
  halay_callbacks *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("callbacks");
  halay_status status = set_up(made, optimizer);
  if (status == HALAY_OK)
    *callbacks = made;
  else
    halay_callbacks_destroy(made);
  return status;
}

static void free_entry(void *item) {
  callback_entry *added = item;
  if (added->release) added->release(added->user);
  free(added);
}

void halay_callbacks_destroy(halay_callbacks *callbacks) {
  if (!callbacks) return;
  bool has_optimizer = callbacks->tracked.tracked_by != NULL;
  if (has_optimizer) log_writers_set_in_epoch(callbacks, false);
  list_clear(&callbacks->entries, free_entry);
  list_clear(&callbacks->rates.schedules, NULL);
  free(callbacks->rates.bases);
  json_decref(callbacks->builtin_states);
  checkpoints_untrack(&callbacks->tracked);
  halay_logs_clear(&callbacks->spare_logs);
  halay_logs_clear(&callbacks->batch_logs);
  halay_logs_clear(&callbacks->carried_logs);
  halay_logs_clear(&callbacks->loading_logs);
  free(callbacks);
}
