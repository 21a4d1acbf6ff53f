#include "callbacks/callbacks.h"
#include "callbacks/logs.h"
#include "core/sized_struct.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The bar's line must not wrap, or it could not be redrawn. */
enum { BAR_WIDTH = 24, TERMINAL_WIDTH = 79, LINE_BYTES = 2048 };
static const double redraw_seconds = 0.1;

typedef struct progress {
  halay_progress_options options;
  bool has_terminal, is_drawn;
  double drawn_at;
} progress;

/* Open MPI gives every rank pipes and a terminal of its own, so ask where mpirun's output goes. */
static bool writes_to_terminal(void) {
  const char *kind = getenv("TERM");
  if (kind && strcmp(kind, "dumb") == 0) return false;
  if (!getenv("OMPI_COMM_WORLD_LOCAL_SIZE")) return isatty(STDERR_FILENO);
  char link[64];
  char target[64] = "";
  snprintf(link, sizeof link, "/proc/%d/fd/2", (int)getppid());
  if (readlink(link, target, sizeof target - 1) < 0) return false;
  return strncmp(target, "/dev/pts/", 9) == 0 || strncmp(target, "/dev/tty", 8) == 0;
}

#define APPEND(...) snprintf(line + strlen(line), LINE_BYTES - strlen(line), __VA_ARGS__)

static void write_line(const progress *self, const halay_event *event, char line[LINE_BYTES]) {
  snprintf(line, LINE_BYTES, "epoch %" PRId64, event->epoch + 1);
  if (self->options.epochs > 0) APPEND("/%" PRId64, self->options.epochs);
  if (event->hook == HALAY_BATCH_END && event->steps_per_epoch > 0) {
    double cells = BAR_WIDTH * (double)(event->batch + 1) / (double)event->steps_per_epoch;
    APPEND("  [");
    for (int cell = 1; cell <= BAR_WIDTH; cell++) APPEND("%c", cell <= cells ? '#' : '.');
    APPEND("] %" PRId64 "/%" PRId64, event->batch + 1, event->steps_per_epoch);
  } else if (event->hook == HALAY_BATCH_END) {
    APPEND("  batch %" PRId64, event->batch + 1);
  }
  for (size_t i = 0; i < halay_logs_count(event->logs); i++)
    APPEND("  %s %.4g", halay_logs_name(event->logs, i), logs_value(event->logs, i));
  for (char *at = line; *at; at++)
    if ((unsigned char)*at < ' ') *at = '?';
}

static halay_status draw(void *user, const halay_event *event) {
  progress *self = user;
  char line[LINE_BYTES];
  if (event->hook == HALAY_BATCH_BEGIN) return HALAY_OK;
  if (event->hook == HALAY_BATCH_END) {
    bool is_recent = self->is_drawn && now_seconds() - self->drawn_at < redraw_seconds;
    if (!self->has_terminal || (is_recent && event->batch + 1 != event->steps_per_epoch))
      return HALAY_OK;
    write_line(self, event, line);
    fprintf(stderr, "\r%.*s\033[K", TERMINAL_WIDTH, line);
    self->is_drawn = true;
    self->drawn_at = now_seconds();
    return HALAY_OK;
  }
  if (self->is_drawn) fputs("\r\033[K", stderr);
  self->is_drawn = false;
  if (event->hook != HALAY_EPOCH_END || self->options.no_epoch_lines) return HALAY_OK;
  write_line(self, event, line);
  fprintf(stderr, "%s\n", line);
  return HALAY_OK;
}

halay_status halay_callbacks_add_progress(halay_callbacks *callbacks,
                                          const halay_progress_options *options) {
  REQUIRE(callbacks);
  progress state = {.has_terminal = writes_to_terminal()};
  TRY(sized_struct_read("halay_progress_options", options, &state.options, sizeof state.options));
  if (halay_rank(callbacks->where.context) != 0) return HALAY_OK;
  return callbacks_add_stock(callbacks, draw, &state, sizeof state, NULL);
}
