/* When to save, and what a checkpoint holds of the callbacks. */
#include "callbacks/callbacks.h"

#include <stdlib.h>

static json_t *save(const void *argument) {
  const halay_callbacks *self = argument;
  int64_t epoch = 0;
  int64_t batch = 0;
  halay_callbacks_position(self, &epoch, &batch);
  json_t *bases = json_array();
  for (size_t i = 0; i < self->rates.base_count; i++)
    json_array_append_new(bases, json_real(self->rates.bases[i]));
  bool is_whole = json_array_size(bases) == self->rates.base_count;
  json_t *saved = json_pack("{sI sI si so so}", "epoch", (json_int_t)epoch, "batch",
                            (json_int_t)batch, "first_ranks", self->rates.first_ranks, "base_rates",
                            bases, "notes", json_deep_copy(self->notes));
  if (is_whole) return saved;
  json_decref(saved);
  return NULL;
}

static halay_status restore(void *argument, json_t *saved, bool applies) {
  halay_callbacks *self = argument;
  json_int_t epoch = 0;
  json_int_t batch = 0;
  int first_ranks = 0;
  json_t *bases = NULL;
  json_t *notes = NULL;
  TRY(json_take(saved, "{sI sI si so so}", "epoch", &epoch, "batch", &batch, "first_ranks",
                &first_ranks, "base_rates", &bases, "notes", &notes));
  size_t count = json_array_size(bases);
  size_t groups = self->where.optimizer->groups.count;
  if (epoch < 0 || batch < 0 || first_ranks < 1 || count > groups || !json_is_object(notes))
    return FAIL(HALAY_ERROR_FILE, "their state does not fit this optimizer");
  if (!applies) {
    double *room = realloc(self->rates.bases, groups * sizeof *room);
    if (room) self->rates.bases = room;
    return room ? HALAY_OK : OUT_OF_MEMORY("base rates");
  }
  for (size_t i = 0; i < count; i++)
    self->rates.bases[i] = json_number_value(json_array_get(bases, i));
  self->rates.base_count = count;
  self->rates.has_seen_a_batch = count > 0;
  self->rates.first_ranks = first_ranks;
  self->next_epoch = epoch;
  self->next_batch = batch;
  json_decref(self->notes);
  self->notes = json_incref(notes);
  self->is_resumed = true;
  return HALAY_OK;
}

static halay_status on_event(void *user, const halay_event *event) {
  halay_checkpoints *checkpoints = ((halay_callbacks *)user)->part.tracker;
  bool has_news = checkpoints->latest_step != event->steps;
  if (event->hook == HALAY_BATCH_END) return halay_checkpoints_save_if_due(checkpoints);
  /* After a stop in mid-epoch, the checkpoint must not say that the epoch is over. */
  if (event->hook == HALAY_EPOCH_END && checkpoints->options.every_steps == 0 && has_news)
    return halay_checkpoints_save(checkpoints);
  if (event->hook != HALAY_TRAIN_END) return HALAY_OK;
  if (has_news) TRY(halay_checkpoints_save(checkpoints));
  return halay_checkpoints_wait(checkpoints);
}

halay_status halay_callbacks_add_checkpoint(halay_callbacks *callbacks,
                                            halay_checkpoints *checkpoints) {
  REQUIRE(callbacks);
  REQUIRE(checkpoints);
  if (checkpoints->optimizer != callbacks->where.optimizer)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the checkpoints are another optimizer's", __func__);
  TRY(checkpoints_track(checkpoints, "", "callbacks",
                        (checkpoint_part){.self = callbacks, .save = save, .restore = restore},
                        &callbacks->part));
  halay_status status = callbacks_add_last(callbacks, on_event, callbacks);
  if (status != HALAY_OK) checkpoints_untrack(&callbacks->part);
  return status;
}
