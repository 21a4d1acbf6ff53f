/* The program's own bytes in a checkpoint, by name. */
#pragma once

#include "core/containers/hash_table.h"
#include "core/containers/list.h"

#include <stdbool.h>

typedef struct blob_value {
  void *data; /* NULL if there is no value */
  size_t bytes;
} blob_value;

typedef struct blob {
  UT_hash_handle hh;
  blob_value value, staged;
  char name[];
} blob;

/* All zeros is an empty one. */
typedef struct blob_store {
  list all;
  blob *by_name;
} blob_store;

/* NULL if there is none of that name. */
blob *blobs_find(const blob_store *self, const char *name);
/* Gives the blob a staged value for the caller to fill, and leaves its value as it is. */
halay_status blobs_stage(blob_store *self, const char *name, size_t bytes, blob **result);
/* The staged value, if there is one, replaces the value or is dropped. This cannot fail. */
void blob_settle(blob *self, bool replaces);
void blobs_free(blob_store *self);
