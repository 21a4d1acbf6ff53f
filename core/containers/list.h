/* A growing array of pointers. A zeroed struct is an empty list. */
#pragma once

#include "core/status.h"

typedef struct list {
  void **items;
  size_t count, capacity;
} list;

/* These allocate ahead, so that the next insertion, or the next `insertions`, cannot fail. */
halay_status list_reserve(list *self);
halay_status list_make_room(list *self, size_t insertions);
halay_status list_insert(list *self, size_t index, void *item);
halay_status list_append(list *self, void *item);
void list_remove(list *self, const void *item);

/* Empties the list, giving each item to `release` unless that is NULL. */
void list_clear(list *self, void (*release)(void *item));
