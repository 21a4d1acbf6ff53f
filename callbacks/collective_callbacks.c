/* The stock callbacks that communicate. */
#include "callbacks/callbacks.h"

#include "runtime/context.h"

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
  TRY(context_check_root(callbacks->where.context, root));
  broadcast_once state = {.root = root};
  return callbacks_add_stock(callbacks, broadcast, &state, sizeof state, NULL);
}

static halay_status average_metrics(void *user, const halay_event *event) {
  (void)user;
  if (event->hook != HALAY_EPOCH_END) return HALAY_OK;
  return halay_logs_average(event->context, event->logs);
}

halay_status halay_callbacks_add_metric_average(halay_callbacks *callbacks) {
  REQUIRE(callbacks);
  return halay_callbacks_add(callbacks, average_metrics, NULL, NULL);
}
