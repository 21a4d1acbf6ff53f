#include "core/status.h"

#include "core/utf8.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* The text is kept for each thread and not each context, because a call may have no context. */
static _Thread_local char last_error[ERROR_TEXT_BYTES];
static _Thread_local uint64_t failures;

uint64_t failure_count(void) { return failures; }

const char *halay_last_error(void) { return last_error; }

const char *halay_version(void) { return HALAY_VERSION; }

/* The last range has Unicode's line breaks, and its marks that change the direction of text. */
static bool is_control(uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e);
}

/* Writes the escaped form of the first character of `text`, and returns the bytes consumed. */
static int escape_character(const char *text, char shown[8]) {
  uint32_t code = 0;
  int length = utf8_read(text, &code);
  if (length > 0 && !is_control(code))
    *(char *)mempcpy(shown, text, (size_t)length) = '\0';
  else if (length > 1)
    snprintf(shown, 8, "\\u%04x", code & 0xffff);
  else if (*text == '\n' || *text == '\r' || *text == '\t')
    snprintf(shown, 8, "\\%c", *text == '\n' ? 'n' : *text == '\r' ? 'r' : 't');
  else
    snprintf(shown, 8, "\\x%02x", (unsigned char)*text);
  return length > 0 ? length : 1;
}

/* A backslash stays as it is, so that a message which quotes another is not escaped twice. */
size_t halay_escape(const char *text, char *escaped, size_t size) {
  size_t length = 0;
  if (!escaped) size = 0;
  if (size > 0) *escaped = '\0';
  while (text && *text) {
    char shown[8];
    text += escape_character(text, shown);
    size_t bytes = strlen(shown);
    if (length + bytes < size) memcpy(escaped + length, shown, bytes + 1);
    length += bytes;
  }
  return length;
}

halay_status halay_fail(halay_status status, const char *format, ...) {
  /* The arguments may point into last_error. */
  char text[ERROR_TEXT_BYTES] = "";
  va_list arguments;
  va_start(arguments, format);
  if (format) vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  halay_escape(text, last_error, sizeof last_error);
  failures++;
  return status;
}
