#include "core/containers/buffer.h"

#include "core/util.h"

#include <stdlib.h>
#include <string.h>

halay_status buffer_reserve(buffer *self, size_t bytes) {
  if (self->data && bytes <= self->capacity) return HALAY_OK;
  size_t capacity = max_size(max_size(bytes, 2 * self->capacity), KIB);
  char *grown = realloc(self->data, capacity);
  if (!grown) return OUT_OF_MEMORY("a buffer");
  self->data = grown;
  self->capacity = capacity;
  return HALAY_OK;
}

halay_status buffer_append(buffer *self, const void *data, size_t bytes) {
  TRY(buffer_reserve(self, self->bytes + bytes));
  if (bytes > 0) memcpy(self->data + self->bytes, data, bytes);
  self->bytes += bytes;
  return HALAY_OK;
}
