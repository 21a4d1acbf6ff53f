#include "callbacks/metric_file.h"

#include "callbacks/logs.h"
#include "core/files.h"

#include <libgen.h>
#include <stdlib.h>

typedef struct metric_file {
  const halay_callbacks *callbacks;
  const metric_format *format;
  int64_t every_steps;
  FILE *file;
  bool has_failed;
  char path[PATH_MAX];
} metric_file;

static const char *occasion(const metric_file *self, const halay_event *event) {
  if (event->hook == HALAY_EPOCH_END) return self->callbacks->is_interrupted ? NULL : "epoch";
  if (event->hook == HALAY_EVAL_END) return "evaluation";
  return event->hook == HALAY_BATCH_END && self->every_steps > 0 &&
                 event->steps_taken % self->every_steps == 0
             ? "batch"
             : NULL;
}

static halay_status flush(const metric_file *self) {
  halay_status status =
      fflush(self->file) == 0 && !ferror(self->file) ? HALAY_OK : CANNOT("write", self->path);
  clearerr(self->file);
  return status;
}

static halay_status on_event(void *user, const halay_event *event) {
  metric_file *self = user;
  const char *when = occasion(self, event);
  if (event->hook == HALAY_TRAIN_BEGIN && self->format->begin_training)
    self->format->begin_training(self->file, event);
  for (size_t i = 0; when && i < halay_logs_count(event->logs); i++)
    self->format->write(self->file, event, when, halay_logs_name(event->logs, i),
                        logs_value(event->logs, i));
  /* An error here would part rank 0 from the others, and perhaps from a checkpoint. */
  bool has_failed = flush(self) != HALAY_OK;
  if (has_failed && !self->has_failed)
    LOG_ONCE(event->context, HALAY_LOG_WARNING, "%s; metrics are being lost", halay_last_error());
  self->has_failed |= has_failed;
  return HALAY_OK;
}

static void close_file(void *user) {
  metric_file *self = user;
  if (self->file) fclose(self->file);
  free(self);
}

static halay_status open_file(metric_file *self, const char *path) {
  char folder[PATH_MAX];
  TRY(path_join(path, "", folder));
  snprintf(self->path, sizeof self->path, "%s", path);
  TRY(folder_make(dirname(folder)));
  self->file = fopen(path, "ae");
  if (!self->file) return CANNOT("write", path);
  if (ftell(self->file) <= 0) self->format->begin_file(self->file);
  return flush(self);
}

halay_status metric_file_add(halay_callbacks *callbacks, const metric_format *format,
                             const char *path, int64_t every_steps) {
  if (every_steps < 0) return FAIL(HALAY_ERROR_ARGUMENT, "every_steps is negative");
  if (halay_rank(callbacks->where.context) != 0) return HALAY_OK;
  metric_file *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a callback");
  *made = (metric_file){callbacks, format, every_steps, .file = NULL};
  halay_status status = open_file(made, path);
  if (status == HALAY_OK) status = halay_callbacks_add(callbacks, on_event, made, close_file);
  if (status != HALAY_OK) close_file(made);
  return status;
}
