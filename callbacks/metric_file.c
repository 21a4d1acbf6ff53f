#include "callbacks/metric_file.h"

#include "callbacks/log_writer.h"
#include "core/os/files.h"

#include <libgen.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct metric_file {
  log_writer writer;
  const halay_callbacks *callbacks;
  const metric_format *format;
  int64_t every_steps;
  FILE *file;
  off_t whole_bytes;      /* the size before the latest write; -1 for a pipe or a device */
  bool has_partial_write; /* That write failed, and some of its bytes are still in the file. */
  char path[PATH_MAX];
} metric_file;

static bool wants(log_writer *writer, const halay_event *event) {
  const metric_file *self = (metric_file *)writer;
  switch (event->hook) {
  case HALAY_TRAIN_BEGIN: return self->format->begin_training != NULL;
  case HALAY_BATCH_END: return self->every_steps > 0 && event->steps_taken % self->every_steps == 0;
  case HALAY_EPOCH_END: return !self->callbacks->is_interrupted;
  default: return event->hook == HALAY_EVAL_END || event->hook == HALAY_TRAIN_END;
  }
}

static void truncate_partial_write(metric_file *self) {
  if (self->has_partial_write)
    self->has_partial_write = ftruncate(fileno(self->file), self->whole_bytes) != 0;
}

static halay_status begin_write(metric_file *self) {
  struct stat about;
  truncate_partial_write(self);
  if (self->has_partial_write || fstat(fileno(self->file), &about) != 0)
    return CANNOT("write", self->path);
  self->whole_bytes = S_ISREG(about.st_mode) ? about.st_size : -1;
  return HALAY_OK;
}

static halay_status end_write(metric_file *self) {
  if (fflush(self->file) == 0 && !ferror(self->file)) return HALAY_OK;
  halay_status status = CANNOT("write", self->path);
  __fpurge(self->file);
  clearerr(self->file);
  self->has_partial_write = self->whole_bytes >= 0;
  truncate_partial_write(self);
  return status;
}

static halay_status write_logs(log_writer *writer, const halay_event *event) {
  static const char *const hook_labels[] = {
      [HALAY_BATCH_END] = "batch", [HALAY_EPOCH_END] = "epoch", [HALAY_EVAL_END] = "evaluation"};
  metric_file *self = (metric_file *)writer;
  TRY(begin_write(self));
  /* A network file system may not report a full disk until the file is synced. */
  if (event->hook == HALAY_TRAIN_END)
    return self->whole_bytes < 0 || fsync(fileno(self->file)) == 0 ? HALAY_OK
                                                                   : CANNOT("write", self->path);
  if (event->hook == HALAY_TRAIN_BEGIN) self->format->begin_training(self->file, event);
  for (size_t i = 0; i < halay_logs_count(event->logs); i++)
    self->format->write(self->file, event, hook_labels[event->hook],
                        log_entry_at(event->logs, i)->name,
                        log_entry_at(event->logs, i)->mean.value);
  return end_write(self);
}

static void close_file(log_writer *writer) {
  metric_file *self = (metric_file *)writer;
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
  TRY(begin_write(self));
  if (self->whole_bytes <= 0) self->format->begin_file(self->file);
  return end_write(self);
}

halay_status metric_file_add(halay_callbacks *callbacks, const metric_format *format,
                             const char *path, int64_t every_steps) {
  if (every_steps < 0) return FAIL(HALAY_ERROR_ARGUMENT, "every_steps is negative");
  if (halay_rank(callbacks->last_event.context) != 0) return HALAY_OK;
  metric_file *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a callback");
  *made = (metric_file){.writer = {.wants = wants, .write = write_logs, .destroy = close_file},
                        .callbacks = callbacks,
                        .format = format,
                        .every_steps = every_steps};
  halay_status status = open_file(made, path);
  if (status == HALAY_OK) return log_writer_add(callbacks, &made->writer);
  close_file(&made->writer);
  return status;
}
