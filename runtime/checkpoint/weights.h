/* Reads weights from safetensors files. They are staged in host memory, and installed only once
 * every rank has read them all. */
#pragma once

#include "runtime/checkpoint/safetensors.h"
#include "runtime/optimizer.h"

typedef struct staged_tensor {
  void *values;
  float *master; /* may be NULL */
} staged_tensor;

typedef struct staged_weights {
  halay_optimizer *optimizer;
  bool converts; /* whether to convert between float types, and to fill the master weights too */
  staged_tensor *tensors;
} staged_weights;

halay_status weights_check_spec(const halay_param *param, const tensor_spec *spec, bool converts);

/* The caller has set `optimizer` and `converts`. */
halay_status weights_begin(staged_weights *self);
halay_status weights_read_tensor(staged_weights *self, const halay_param *param,
                                 const safetensors *file, const char *stored_name);
halay_status weights_check_complete(const staged_weights *self, const char *path);
halay_status weights_install(const staged_weights *self);
void weights_free(staged_weights *self);
