#include "runtime/checkpoint/blobs.h"

#include <stdlib.h>
#include <string.h>

blob *blobs_find(const blob_store *self, const char *name) {
  blob *found = NULL;
  HASH_FIND_STR(self->by_name, name, found);
  return found;
}

static halay_status add(blob_store *self, const char *name, blob **result) {
  TRY(list_reserve(&self->all));
  size_t name_bytes = strlen(name) + 1;
  blob *made = calloc(1, sizeof *made + name_bytes);
  if (!made) return OUT_OF_MEMORY("a blob");
  memcpy(made->name, name, name_bytes);
  list_append(&self->all, made);
  *result = made;
  HASH_ADD_STR(self->by_name, name, made);
  return made->hh.tbl ? HALAY_OK : OUT_OF_MEMORY("a blob");
}

halay_status blobs_stage(blob_store *self, const char *name, size_t bytes, blob **result) {
  *result = blobs_find(self, name);
  if (!*result) TRY(add(self, name, result));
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

static void free_blob(void *item) {
  free(((blob *)item)->value.data);
  free(item);
}

void blobs_free(blob_store *self) {
  HASH_CLEAR(hh, self->by_name);
  list_clear(&self->all, free_blob);
}
