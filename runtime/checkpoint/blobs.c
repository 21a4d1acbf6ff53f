#include "runtime/checkpoint/blobs.h"

#include <stdlib.h>
#include <string.h>

blob *blobs_find(const blob *table, const char *name) {
  blob *found = NULL;
  HASH_FIND_STR(table, name, found);
  return found;
}

/* Returns NULL if memory runs out. */
static blob *add(blob **table, const char *name) {
  size_t name_bytes = strlen(name) + 1;
  blob *made = calloc(1, sizeof *made + name_bytes);
  if (!made) return NULL;
  memcpy(made->name, name, name_bytes);
  HASH_ADD_STR(*table, name, made);
  if (made->hh.tbl) return made;
  free(made);
  return NULL;
}

halay_status blobs_stage(blob **table, const char *name, size_t bytes, blob **result) {
  *result = blobs_find(*table, name);
  if (!*result) *result = add(table, name);
  if (!*result) return OUT_OF_MEMORY("a blob");
  blob_settle(*result, false);
  (*result)->staged = (blob_value){bytes < SIZE_MAX / 2 ? malloc(bytes + 1) : NULL, bytes};
  return (*result)->staged.data ? HALAY_OK : OUT_OF_MEMORY("a blob");
}

void blob_settle(blob *self, bool replaces) {
  if (!self->staged.data) return;
  free(replaces ? self->value.data : self->staged.data);
  if (replaces) self->value = self->staged;
  self->staged = (blob_value){0};
}

void blobs_free(blob **table) {
  blob *next = *table;
  HASH_CLEAR(hh, *table);
  for (blob *one = next; one; one = next) {
    next = one->hh.next;
    free(one->value.data);
    free(one);
  }
}
