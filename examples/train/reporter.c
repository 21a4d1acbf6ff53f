#include "examples/train/reporter.h"

#include "cli/outcome.h"
#include "examples/train/curves.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char blob_name[] = "curves";

typedef struct reporter {
  const config *settings;
  halay_checkpoints *checkpoints;
  epoch_record epochs[];
} reporter;

static halay_status save_curves(const reporter *self, int64_t epochs) {
  bool is_saved = curves_write(self->settings->curves, self->epochs, (size_t)epochs);
  return is_saved ? HALAY_OK : HALAY_ERROR_CALLBACK;
}

static halay_status record_epoch(reporter *self, const halay_event *event) {
  double *values = self->epochs[event->epoch].values;
  for (int which = 0; which < METRICS; which++)
    check(halay_logs_get(event->logs, metric_names[which], &values[which]));
  size_t bytes = (size_t)(event->epoch + 1) * sizeof(epoch_record);
  /* A resumed run ends a stopped epoch again. */
  if (self->checkpoints && !halay_should_stop(event->optimizer))
    check(halay_checkpoints_set_blob(self->checkpoints, blob_name, self->epochs, bytes));
  printf("epoch %2" PRId64 "/%" PRId64
         "  loss %.4f  test %.2f%%  lr %-8.3g  compute %.2f s  step %.3f s\n",
         event->epoch + 1, self->settings->epochs, values[TRAIN_LOSS], 100 * values[TEST_ACCURACY],
         values[LEARNING_RATE], values[COMPUTE_SECONDS], values[STEP_SECONDS]);
  fflush(stdout);
  return save_curves(self, event->epoch + 1);
}

/* Writing the curves now also finds a bad path now, not after an epoch. */
static halay_status begin(reporter *self) {
  const void *saved = NULL;
  size_t bytes = 0;
  if (self->checkpoints)
    check(halay_checkpoints_get_blob(self->checkpoints, blob_name, &saved, &bytes));
  int64_t epochs = (int64_t)(bytes / sizeof(epoch_record));
  if (epochs > self->settings->epochs) epochs = self->settings->epochs;
  if (saved) memcpy(self->epochs, saved, (size_t)epochs * sizeof(epoch_record));
  return save_curves(self, epochs);
}

static halay_status report(void *user, const halay_event *event) {
  reporter *self = user;
  if (event->hook == HALAY_TRAIN_BEGIN) return begin(self);
  return event->hook == HALAY_EPOCH_END ? record_epoch(self, event) : HALAY_OK;
}

halay_status reporter_add(halay_callbacks *callbacks, const config *settings,
                          halay_checkpoints *checkpoints) {
  reporter *self = allocate(1, sizeof *self + (size_t)settings->epochs * sizeof(epoch_record));
  *self = (reporter){settings, checkpoints};
  return halay_callbacks_add(callbacks, report, self, free);
}
