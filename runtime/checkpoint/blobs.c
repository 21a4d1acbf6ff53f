#include "runtime/checkpoint/blobs.h"

#include <stdlib.h>
#include <string.h>

blob *blobs_find(const blob_store *self, const char *name) {
  named key = name_key(name);
  return (blob *)name_table_find(&self->by_name, &key);
}

static halay_status add(blob_store *self, const char *name, blob **result) {
  TRY(list_reserve(&self->all));
  size_t name_bytes = strlen(name) + 1;
  blob *made = calloc(1, sizeof *made + name_bytes);
  if (!made) return OUT_OF_MEMORY("a blob");
  made->key = name_key(memcpy(made->name, name, name_bytes));
  list_append(&self->all, made);
  *result = made;
  return name_table_insert(&self->by_name, &made->key);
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
  list_clear(&self->all, free_blob);
  free(self->by_name.chains);
}
