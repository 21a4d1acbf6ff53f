#include "collectives/comm/mismatch_details.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void details_add(mismatch_details *self, const char *format, ...) {
  if (self->capacity - self->bytes < DETAIL_BYTES) {
    size_t capacity = 2 * self->capacity + DETAIL_BYTES;
    char *text = realloc(self->text, capacity);
    self->out_of_memory |= !text;
    if (!text) return;
    self->text = text;
    self->capacity = capacity;
  }
  char *detail = self->text + self->bytes;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(detail, DETAIL_BYTES, format, arguments);
  va_end(arguments);
  self->bytes += strlen(detail) + 1;
}

const char *details_at(const mismatch_details *self, size_t position) {
  if (position >= self->bytes) return "nothing more";
  while (position > 0 && self->text[position - 1] != '\0') position--;
  return self->text + position;
}
