#include "cli/print.h"

#include "cli/errors.h"

#include <stdlib.h>

char *escaped_vformat(const char *format, va_list values) {
  char *text = NULL;
  if (vasprintf(&text, format, values) < 0)
    check(halay_fail(HALAY_ERROR_RESOURCE, "out of memory for a line of output"));
  size_t size = halay_escape(text, NULL, 0) + 1;
  char *escaped = allocate(size, 1);
  halay_escape(text, escaped, size);
  free(text);
  return escaped;
}

void print_line(FILE *file, const char *format, ...) {
  va_list values;
  va_start(values, format);
  char *line = escaped_vformat(format, values);
  va_end(values);
  fprintf(file, "%s\n", line);
  free(line);
}
