/* The safetensors format: 8 bytes of length, a JSON header, then the tensors end to end. */
#ifndef HALAY_RUNTIME_CHECKPOINT_SAFETENSORS_H
#define HALAY_RUNTIME_CHECKPOINT_SAFETENSORS_H

#include "core/json_file.h"

#include <halay/param.h>

typedef struct tensor_form {
  halay_dtype dtype;
  int ndim;
  int64_t shape[HALAY_MAX_DIMS];
} tensor_form;

/* Fails unless a file can hold a tensor of that name. */
halay_status safetensors_check_name(const char *name);
const char *safetensors_type_name(halay_dtype dtype);
json_t *json_shape(const int64_t *shape, int ndim);
/* From a type's name and a list. A type that Halay lacks becomes one that is not valid. */
halay_status tensor_form_read(const char *name, const char *type, json_t *shape, tensor_form *form,
                              size_t *length);

typedef struct stored_tensor {
  const char *name;
  tensor_form form;
  size_t length;
  uint64_t at, bytes; /* in the file */
} stored_tensor;

typedef struct safetensors {
  const char *path;
  int file;
  json_t *header;
  stored_tensor *tensors;
  size_t count;
} safetensors;

/* Checks the whole header, then gives each tensor to `visit`, until that fails. */
halay_status safetensors_visit(const char *path,
                               halay_status (*visit)(void *user, const safetensors *file,
                                                     const stored_tensor *tensor),
                               void *user);
/* Elements `first` to `first + length`. */
halay_status safetensors_read(const safetensors *file, const stored_tensor *tensor, size_t first,
                              size_t length, void *to);

#endif
