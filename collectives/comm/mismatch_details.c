#include "collectives/comm/mismatch_details.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void facts_add(facts *self, const char *format, ...) {
  if (self->capacity - self->bytes < FACT_BYTES) {
    size_t capacity = 2 * self->capacity + FACT_BYTES;
    char *text = realloc(self->text, capacity);
    self->out_of_memory |= !text;
    if (!text) return;
    self->text = text;
    self->capacity = capacity;
  }
  char *fact = self->text + self->bytes;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fact, FACT_BYTES, format, arguments);
  va_end(arguments);
  self->bytes += strlen(fact) + 1;
}

const char *facts_at(const facts *self, size_t position) {
  if (position >= self->bytes) return "nothing more";
  while (position > 0 && self->text[position - 1] != '\0') position--;
  return self->text + position;
}
