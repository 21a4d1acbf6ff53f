#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Per thread rather than per context, because a call can fail for want of a context. */
static _Thread_local char last_error[ERROR_TEXT_BYTES];
static _Thread_local uint64_t failures;

uint64_t failure_count(void) { return failures; }

const char *halay_last_error(void) { return last_error; }

const char *halay_version(void) { return HALAY_VERSION; }

halay_status halay_fail(halay_status status, const char *format, ...) {
  /* The arguments may point into last_error. */
  char text[ERROR_TEXT_BYTES] = "";
  va_list arguments;
  va_start(arguments, format);
  if (format) vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  memcpy(last_error, text, sizeof text);
  failures++;
  return status;
}
