#include "callbacks/log_writer.h"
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
  log_writer writer;
  halay_progress_options options;
  bool has_terminal, is_drawn;
  bool is_among_batches; /* The bar shows only then, since otherwise the program may print. */
  double requested_at;
} progress;

/* Open MPI gives each rank pipes and a pseudo-terminal, so this checks mpirun's own stderr. */
static bool writes_to_terminal(void) {
  const char *kind = getenv("TERM");
  if (kind && strcmp(kind, "dumb") == 0) return false;
  if (!getenv("OMPI_COMM_WORLD_LOCAL_SIZE")) return isatty(STDERR_FILENO);
  char link_path[64];
  char target[64] = "";
  snprintf(link_path, sizeof link_path, "/proc/%d/fd/2", (int)getppid());
  if (readlink(link_path, target, sizeof target - 1) < 0) return false;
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
    APPEND("  %s %.4g", log_entry_at(event->logs, i)->name,
           log_entry_at(event->logs, i)->mean.value);
}

static void erase_bar(progress *self) {
  if (self->is_drawn) fputs("\r\033[K", stderr);
  self->is_drawn = false;
}

static bool wants(log_writer *writer, const halay_event *event) {
  progress *self = (progress *)writer;
  self->is_among_batches = event->hook == HALAY_BATCH_BEGIN || event->hook == HALAY_BATCH_END;
  if (!self->is_among_batches) erase_bar(self);
  if (event->hook == HALAY_EPOCH_END) return !self->options.no_epoch_lines;
  if (event->hook != HALAY_BATCH_END || !self->has_terminal) return false;
  bool is_recent = self->is_drawn && now_seconds() - self->requested_at < redraw_seconds;
  if (is_recent && event->batch + 1 != event->steps_per_epoch) return false;
  self->requested_at = now_seconds();
  return true;
}

static halay_status draw(log_writer *writer, const halay_event *event) {
  progress *self = (progress *)writer;
  char raw[LINE_BYTES];
  char line[2 * LINE_BYTES];
  write_line(self, event, raw);
  halay_escape(raw, line, sizeof line);
  if (event->hook == HALAY_EPOCH_END) {
    erase_bar(self);
    fprintf(stderr, "%s\n", line);
  } else if (self->is_among_batches) {
    fprintf(stderr, "\r%.*s\033[K", TERMINAL_WIDTH, line);
    self->is_drawn = true;
  }
  return HALAY_OK;
}

static void destroy(log_writer *writer) { free(writer); }

halay_status halay_callbacks_add_progress(halay_callbacks *callbacks,
                                          const halay_progress_options *options) {
  REQUIRE(callbacks);
  halay_progress_options given;
  TRY(sized_struct_read("halay_progress_options", options, &given, sizeof given));
  if (halay_rank(callbacks->last_event.context) != 0) return HALAY_OK;
  progress *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a callback");
  *made = (progress){.writer = {.wants = wants, .write = draw, .destroy = destroy},
                     .options = given,
                     .has_terminal = writes_to_terminal()};
  return log_writer_add(callbacks, &made->writer);
}
