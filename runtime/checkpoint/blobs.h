/* The program's own bytes in a checkpoint, by name. */
#pragma once

#include "core/containers/hash_table.h"
#include "core/status.h"

#include <stdbool.h>

typedef struct blob_value {
  void *data; /* NULL if there is no value */
  size_t bytes;
} blob_value;

/* A table of blobs is a pointer to the first, or NULL. `hh.next` follows the order of insertion. */
typedef struct blob {
  UT_hash_handle hh;
  blob_value value, staged;
  char name[];
} blob;

/* NULL if there is none of that name. */
blob *blobs_find(const blob *table, const char *name);
/* Gives the blob a staged value for the caller to fill, and leaves its value as it is. */
halay_status blobs_stage(blob **table, const char *name, size_t bytes, blob **result);
/* The staged value, if there is one, replaces the value or is dropped. This cannot fail. */
void blob_settle(blob *self, bool replaces);
void blobs_free(blob **table);
