#include "core/containers/list.h"

#include "core/util.h"

#include <stdlib.h>
#include <string.h>

halay_status list_reserve(list *self) { return list_make_room(self, 1); }

halay_status list_make_room(list *self, size_t insertions) {
  if (self->count + insertions <= self->capacity) return HALAY_OK;
  size_t capacity = max_size(self->count + insertions + 7, 2 * self->capacity);
  void **items = realloc(self->items, capacity * sizeof *items);
  if (!items) return OUT_OF_MEMORY("a list");
  self->items = items;
  self->capacity = capacity;
  return HALAY_OK;
}

halay_status list_insert(list *self, size_t index, void *item) {
  TRY(list_reserve(self));
  memmove(self->items + index + 1, self->items + index, (self->count++ - index) * sizeof item);
  self->items[index] = item;
  return HALAY_OK;
}

halay_status list_append(list *self, void *item) { return list_insert(self, self->count, item); }

void list_remove(list *self, const void *item) {
  size_t kept = 0;
  for (size_t i = 0; i < self->count; i++)
    if (self->items[i] != item) self->items[kept++] = self->items[i];
  self->count = kept;
}

void list_clear(list *self, void (*release)(void *item)) {
  for (size_t i = 0; release && i < self->count; i++) release(self->items[i]);
  free(self->items);
  *self = (list){0};
}
