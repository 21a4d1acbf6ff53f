#include "examples/train/reporter.h"

#include "cli/outcome.h"
#include "examples/train/curves.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAR_WIDTH = 30 };

typedef struct reporter {
  const config *settings;
  bool has_terminal;
  int64_t cells_drawn;
  epoch_record epochs[];
} reporter;

/* Open MPI gives every rank a terminal of its own, so ask where mpirun's output goes instead. */
static bool writes_to_terminal(void) {
  const char *kind = getenv("TERM");
  if (!isatty(STDOUT_FILENO) || (kind && strcmp(kind, "dumb") == 0)) return false;
  if (!getenv("OMPI_COMM_WORLD_LOCAL_SIZE")) return true;
  char link[64];
  char target[64] = "";
  snprintf(link, sizeof link, "/proc/%d/fd/1", (int)getppid());
  if (readlink(link, target, sizeof target - 1) < 0) return false;
  return strncmp(target, "/dev/pts/", 9) == 0 || strncmp(target, "/dev/tty", 8) == 0;
}

static void draw_bar(reporter *self, const halay_event *event) {
  int64_t cells = (event->batch + 1) * BAR_WIDTH / event->steps_per_epoch;
  if (cells == self->cells_drawn) return;
  self->cells_drawn = cells;
  printf("\repoch %2" PRId64 "/%" PRId64 "  [", event->epoch + 1, self->settings->epochs);
  for (int cell = 0; cell < BAR_WIDTH; cell++) putchar(cell < cells ? '#' : '.');
  printf("] %" PRId64 "/%" PRId64, event->batch + 1, event->steps_per_epoch);
  fflush(stdout);
}

static halay_status save_curves(const reporter *self, int64_t epochs) {
  bool is_saved = curves_write(self->settings->curves, self->epochs, (size_t)epochs);
  return is_saved ? HALAY_OK : HALAY_ERROR_CALLBACK;
}

static halay_status record_epoch(reporter *self, const halay_event *event) {
  double *values = self->epochs[event->epoch].values;
  for (int which = 0; which < METRICS; which++)
    check(halay_logs_get(event->logs, metric_names[which], &values[which]));
  if (self->has_terminal) fputs("\r\033[K", stdout);
  self->cells_drawn = -1;
  printf("epoch %2" PRId64 "/%" PRId64
         "  loss %.4f  test %.2f%%  lr %-8.3g  compute %.2f s  step %.3f s\n",
         event->epoch + 1, self->settings->epochs, values[TRAIN_LOSS], 100 * values[TEST_ACCURACY],
         values[LEARNING_RATE], values[COMPUTE_SECONDS], values[STEP_SECONDS]);
  fflush(stdout);
  return save_curves(self, event->epoch + 1);
}

static halay_status report(void *user, const halay_event *event) {
  reporter *self = user;
  if (event->hook == HALAY_TRAIN_BEGIN) return save_curves(self, 0); /* fail now, not later */
  if (event->hook == HALAY_BATCH_END && self->has_terminal) draw_bar(self, event);
  return event->hook == HALAY_EPOCH_END ? record_epoch(self, event) : HALAY_OK;
}

halay_status reporter_add(halay_callbacks *callbacks, const config *settings) {
  reporter *self = allocate(1, sizeof *self + (size_t)settings->epochs * sizeof(epoch_record));
  *self = (reporter){.settings = settings, .has_terminal = writes_to_terminal(), .cells_drawn = -1};
  return halay_callbacks_add(callbacks, report, self, free);
}
