#include "examples/train/reporter.h"

#include "cli/errors.h"
#include "examples/train/curves.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char blob_name[] = "curves";

struct reporter {
  const train_config *config;
  halay_checkpoints *checkpoints;
  int64_t epoch_count;
  epoch_record epochs[];
};

static bool save_curves(const reporter *self) {
  return curves_write(self->config->curves, self->epochs, (size_t)self->epoch_count);
}

static halay_status record_epoch(reporter *self, const halay_event *event) {
  double *values = self->epochs[event->epoch].values;
  for (int which = 0; which < METRICS; which++)
    check(halay_logs_get(event->logs, metric_names[which], &values[which]));
  size_t bytes = (size_t)(event->epoch + 1) * sizeof(epoch_record);
  /* An epoch that was stopped early is left out of the checkpoint's curves, because the resumed run
   * finishes that epoch and records it. */
  if (self->checkpoints && !halay_should_stop(event->optimizer))
    check(halay_checkpoints_set_blob(self->checkpoints, blob_name, self->epochs, bytes));
  printf("epoch %2" PRId64 "/%" PRId64
         "  loss %.4f  test %.2f%%  lr %-8.3g  compute %.2f s  step %.3f s\n",
         event->epoch + 1, self->config->epochs, values[TRAIN_LOSS], 100 * values[TEST_ACCURACY],
         values[LEARNING_RATE], values[COMPUTE_SECONDS], values[STEP_SECONDS]);
  fflush(stdout);
  self->epoch_count = event->epoch + 1;
  /* Returning an error here would end the run before this epoch's checkpoint is saved. If the file
   * still cannot be written at the end, reporter_finish fails. */
  if (!save_curves(self)) fprintf(stderr, "halay-train: warning: %s\n", halay_last_error());
  return HALAY_OK;
}

/* Restores the curves from the checkpoint. It also writes them at once, so that a bad --curves path
 * fails before the first epoch. */
static halay_status begin(reporter *self) {
  const void *saved = NULL;
  size_t bytes = 0;
  if (self->checkpoints)
    check(halay_checkpoints_get_blob(self->checkpoints, blob_name, &saved, &bytes));
  int64_t epochs = (int64_t)(bytes / sizeof(epoch_record));
  if (epochs > self->config->epochs) epochs = self->config->epochs;
  if (saved) memcpy(self->epochs, saved, (size_t)epochs * sizeof(epoch_record));
  self->epoch_count = epochs;
  return save_curves(self) ? HALAY_OK : HALAY_ERROR_CALLBACK;
}

static halay_status report(void *user, const halay_event *event) {
  reporter *self = user;
  if (event->hook == HALAY_TRAIN_BEGIN) return begin(self);
  return event->hook == HALAY_EPOCH_END ? record_epoch(self, event) : HALAY_OK;
}

reporter *reporter_add(halay_callbacks *callbacks, const train_config *config,
                       halay_checkpoints *checkpoints) {
  reporter *self = allocate(1, sizeof *self + (size_t)config->epochs * sizeof(epoch_record));
  *self = (reporter){.config = config, .checkpoints = checkpoints};
  check(halay_callbacks_add(callbacks, report, self, free));
  return self;
}

bool reporter_finish(const reporter *self) { return save_curves(self); }
