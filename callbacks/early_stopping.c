#include "callbacks/callbacks.h"
#include "core/sized_struct.h"
#include "runtime/checkpoint/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

typedef struct early_stopping {
  halay_callbacks *callbacks;
  halay_early_stopping_options options;
  char metric[HALAY_MAX_NAME_BYTES + 1];
  char state_name[HALAY_MAX_NAME_BYTES + 32];
} early_stopping;

/* A rank that lacks the metric still takes part in the average, so that all ranks get the error. */
static halay_status mean_of_metric(const early_stopping *self, const halay_event *event,
                                   double *mean) {
  const log_entry *own = logs_find(event->logs, self->metric);
  halay_logs alone = {0};
  halay_status status =
      own ? halay_logs_add(&alone, own->name, own->mean.value, own->mean.weight) : HALAY_OK;
  if (status == HALAY_OK) status = halay_logs_average(event->context, &alone);
  if (status == HALAY_OK) status = halay_logs_get(&alone, self->metric, mean);
  halay_logs_clear(&alone);
  return prefix_error("early stopping", status);
}

static void stop_if_due(const early_stopping *self, const halay_event *event, json_int_t waited) {
  if (waited < self->options.patience) return;
  stop_set_agreed(&event->optimizer->stop, true);
  LOG_ONCE(event->context, HALAY_LOG_INFO,
           "stopping early: '%s' has not improved for %lld epoch(s)", self->metric, waited);
}

static halay_status on_early_stopping_event(void *user, const halay_event *event) {
  const early_stopping *self = user;
  json_t *state = json_object_get(self->callbacks->builtin_states, self->state_name);
  json_int_t waited = json_integer_value(json_object_get(state, "epochs_waited"));
  /* A run that stopped early stays stopped when it is started again. */
  if (event->hook == HALAY_TRAIN_BEGIN) stop_if_due(self, event, waited);
  if (event->hook != HALAY_EPOCH_END || self->callbacks->is_interrupted) return HALAY_OK;
  double mean = 0;
  TRY(mean_of_metric(self, event, &mean));
  json_t *best = json_object_get(state, "best");
  double gain = (mean - json_number_value(best)) * (self->options.maximizes ? 1 : -1);
  bool improves = isfinite(mean) && (!best || gain > self->options.min_delta);
  waited = improves ? 0 : waited + (waited < INT64_MAX);
  state = json_pack(improves ? "{so sI}" : "{so* sI}", "best",
                    improves ? json_real(mean) : json_incref(best), "epochs_waited", waited);
  if (json_object_set_new(self->callbacks->builtin_states, self->state_name, state) != 0)
    return OUT_OF_MEMORY("early stopping");
  stop_if_due(self, event, waited);
  return HALAY_OK;
}

halay_status halay_callbacks_add_early_stopping(halay_callbacks *callbacks, const char *metric,
                                                const halay_early_stopping_options *options) {
  REQUIRE(callbacks);
  REQUIRE(metric);
  TRY(safetensors_check_name(metric));
  early_stopping state = {.callbacks = callbacks};
  TRY(sized_struct_read("halay_early_stopping_options", options, &state.options,
                        sizeof state.options));
  if (state.options.patience < 0 || !(state.options.min_delta >= 0))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "early stopping has patience %" PRId64
                " and min_delta %g, but neither may be negative",
                state.options.patience, state.options.min_delta);
  if (state.options.patience == 0) state.options.patience = 1;
  snprintf(state.metric, sizeof state.metric, "%s", metric);
  snprintf(state.state_name, sizeof state.state_name, "early stopping on %s", metric);
  return callbacks_add_builtin(callbacks, on_early_stopping_event, &state, sizeof state, NULL);
}
