#include "core/log.h"

#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>

void log_write(const logger *log, halay_log_level level, const char *format, ...) {
  if (level < log->lowest) return;
  char text[ERROR_TEXT_BYTES];
  char message[ERROR_TEXT_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  halay_escape(text, message, sizeof message);
  if (log->function)
    log->function(log->user, level, message);
  else
    fprintf(stderr, "halay: %s%s\n", level == HALAY_LOG_WARNING ? "warning: " : "", message);
}
