/* The safetensors format: 8 bytes of length, a JSON header, then the tensors end to end. */
#pragma once

#include "core/json.h"

#include <halay/param.h>

typedef struct tensor_spec {
  halay_dtype dtype;
  int ndim;
  int64_t shape[HALAY_MAX_DIMS];
  size_t length;
  const char *type_name; /* as the file spells it */
} tensor_spec;

/* Fails unless a file can hold a tensor of that name. */
halay_status safetensors_check_name(const char *name);
const char *safetensors_type_name(halay_dtype dtype);
json_t *json_shape(const int64_t *shape, int ndim);
/* Parses a type's name and a JSON shape. A type that Halay lacks gives an invalid dtype. */
halay_status tensor_spec_read(const char *name, const char *type, json_t *shape, tensor_spec *spec);

typedef struct stored_tensor {
  const char *name;
  tensor_spec spec;
  uint64_t at, bytes; /* in the file */
} stored_tensor;

typedef struct safetensors {
  const char *path;
  int file;
  json_t *entries, *metadata; /* from the header; `metadata` may be NULL or not an object */
  uint64_t data_at;
  stored_tensor *tensors; /* in the order of their data */
  size_t count;
} safetensors;

/* Reads the header, and checks that the tensors fill the file. A tensor whose type or shape Halay
 * cannot hold is no error yet, and is listed with a dtype that is not valid. The caller closes the
 * file, on failure too. */
halay_status safetensors_open(const char *path, safetensors *self);
void safetensors_close(safetensors *self);
/* Fails if the file has no such tensor, or if Halay cannot hold its shape. */
halay_status safetensors_find(const safetensors *self, const char *name, stored_tensor *tensor);

typedef halay_status tensor_visitor(void *user, const safetensors *file, const stored_tensor *one);
/* Opens the file and calls `visit` for each tensor, stopping at the first failure. */
halay_status safetensors_visit(const char *path, tensor_visitor *visit, void *user);
/* Reads `length` elements, starting at element `first`. */
halay_status safetensors_read(const safetensors *file, const stored_tensor *tensor, size_t first,
                              size_t length, void *to);
