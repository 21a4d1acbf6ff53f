#include "tests/support/check.h"

#include <stdio.h>

static bool matches(const char *message, const char *text) {
  while (*text && message) {
    size_t length = strcspn(text, "*");
    message = memmem(message, strlen(message), text, length);
    if (message) message += length;
    text += length + (text[length] == '*');
  }
  return message != NULL;
}

void check_status(halay_status got, halay_status want, const char *text, const char *file,
                  int line) {
  if (got == want && matches(halay_last_error(), text)) return;
  print_error("expected status %d \"%s\", got %d \"%s\"\n", want, text, got, halay_last_error());
  _fail(file, line);
}

void check_near(double got, double want, double tolerance, const char *file, int line) {
  if (got == want || (isfinite(want) && fabs(got - want) <= tolerance) ||
      (isnan(got) && isnan(want)))
    return;
  print_error("expected %.9g within %.3g, got %.9g\n", want, tolerance, got);
  _fail(file, line);
}

void *zeros(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) abort();
  return memory;
}
