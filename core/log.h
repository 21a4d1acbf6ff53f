#pragma once

#include <halay/context.h>

typedef struct logger {
  halay_log_function function; /* If NULL, messages go to stderr. */
  void *user;
  halay_log_level lowest;
} logger;

/* Logs one line. Control characters are escaped, newlines too. */
__attribute__((format(printf, 3, 4))) void log_write(const logger *log, halay_log_level level,
                                                     const char *format, ...);
