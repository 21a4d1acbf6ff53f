/* The built-in callbacks that communicate. */
#include "callbacks/callbacks.h"

#include "runtime/outfeed/queue.h"

#include <stdio.h>

typedef struct broadcast_once {
  int root;
  bool is_done;
} broadcast_once;

static halay_status broadcast(void *user, const halay_event *event) {
  broadcast_once *self = user;
  if (event->hook != HALAY_TRAIN_BEGIN || self->is_done) return HALAY_OK;
  TRY(halay_optimizer_broadcast(event->optimizer, self->root));
  self->is_done = true;
  return HALAY_OK;
}

halay_status halay_callbacks_add_broadcast(halay_callbacks *callbacks, int root) {
  REQUIRE(callbacks);
  TRY(context_check_root(callbacks->last_event.context, root));
  broadcast_once state = {.root = root};
  return callbacks_add_builtin(callbacks, broadcast, &state, sizeof state, NULL);
}

static halay_status average_metrics(void *user, const halay_event *event) {
  (void)user;
  if (event->hook != HALAY_EPOCH_END && event->hook != HALAY_EVAL_END) return HALAY_OK;
  return halay_logs_average(event->context, event->logs);
}

halay_status halay_callbacks_add_metric_average(halay_callbacks *callbacks) {
  REQUIRE(callbacks);
  TRY(halay_callbacks_add(callbacks, average_metrics, NULL, NULL));
  callbacks->has_metric_average = true;
  return HALAY_OK;
}

typedef struct outfeed_mean {
  halay_outfeed *queue;
  char name[HALAY_MAX_NAME_BYTES + 1];
} outfeed_mean;

/* Every rank takes part, since it cannot know whether the others have values. */
static halay_status log_outfeed(void *user, const halay_event *event) {
  const outfeed_mean *self = user;
  if (event->hook != HALAY_BATCH_END && event->hook != HALAY_EVAL_BATCH_END) return HALAY_OK;
  size_t records = 0;
  double sum_and_count[2] = {0, 0};
  TRY(halay_outfeed_dequeue(self->queue, &records));
  for (size_t i = 0; i < records; i++) {
    const queue_record *record = self->queue->taken.items[i];
    for (const record_entry *entry = record->entries; entry < record->entries + record->count;
         entry++) {
      for (size_t at = 0; at < entry->length; at++) sum_and_count[0] += entry->values[at];
      sum_and_count[1] += (double)entry->length;
    }
  }
  char operation[HALAY_MAX_NAME_BYTES];
  snprintf(operation, sizeof operation, "the outfeed callback for %.900s", self->name);
  TRY(halay_allreduce(event->context, operation, sum_and_count, 2, HALAY_F64, HALAY_SUM));
  return sum_and_count[1] > 0
             ? halay_logs_set(event->logs, self->name, sum_and_count[0] / sum_and_count[1])
             : HALAY_OK;
}

halay_status halay_callbacks_add_outfeed(halay_callbacks *callbacks, halay_outfeed *queue,
                                         const char *name) {
  REQUIRE(callbacks);
  REQUIRE(queue);
  REQUIRE(name);
  TRY(logs_check_name(name));
  outfeed_mean state = {.queue = queue};
  snprintf(state.name, sizeof state.name, "%s", name);
  return callbacks_add_builtin(callbacks, log_outfeed, &state, sizeof state, NULL);
}
