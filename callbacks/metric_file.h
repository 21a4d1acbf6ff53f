/* A file that rank 0 writes the logs to, in some format. */
#pragma once

#include "callbacks/callbacks.h"

#include <stdio.h>

typedef struct metric_format {
  void (*begin_file)(FILE *file);
  void (*begin_training)(FILE *file, const halay_event *event); /* optional */
  /* `when` is "batch", "epoch" or "evaluation". */
  void (*write)(FILE *file, const halay_event *event, const char *when, const char *name,
                double value);
} metric_format;

/* Makes the file's folder, and appends to the file. A write that fails is truncated away, so that
 * later writes can be read. */
halay_status metric_file_add(halay_callbacks *callbacks, const metric_format *format,
                             const char *path, int64_t every_steps);
