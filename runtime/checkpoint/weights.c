#include "runtime/checkpoint/weights.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/reduce.h"
#include "runtime/memory.h"
#include "runtime/model/params.h"
#include "runtime/model/shapes.h"
#include "runtime/sharding/state.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

halay_status weights_check_spec(const halay_param *param, const tensor_spec *spec, bool converts) {
  if (!dtype_is_valid(spec->dtype))
    return FAIL(HALAY_ERROR_FILE,
                "tensor '%s' has the type %.40s, which Halay cannot read; save it as %s",
                param->name, spec->type_name, safetensors_type_name(param->dtype));
  bool is_convertible = converts && spec->dtype <= HALAY_F64 && param->dtype <= HALAY_F64;
  if ((spec->dtype == param->dtype || is_convertible) && spec->ndim == param->ndim &&
      memcmp(spec->shape, param->shape, (size_t)spec->ndim * sizeof *spec->shape) == 0)
    return HALAY_OK;
  char shapes[2][SHAPE_TEXT_BYTES];
  return FAIL(HALAY_ERROR_FILE, "tensor '%s' is %s %s there, but %s %s here", param->name,
              dtype_name(spec->dtype), shape_text(spec->shape, spec->ndim, shapes[0]),
              dtype_name(param->dtype), shape_text(param->shape, param->ndim, shapes[1]));
}

halay_status weights_begin(staged_weights *self) {
  self->tensors = calloc(self->optimizer->model.params.count, sizeof *self->tensors);
  return self->tensors ? HALAY_OK : OUT_OF_MEMORY("reading weights");
}

/* Returns NULL if memory runs out. */
static void *converted(const void *values, halay_dtype from, halay_dtype to, size_t length) {
  void *result = malloc(length * dtype_bytes(to) + 1);
  reduce_spec how = conversion(from, to, 1);
  if (result) cpu_convert(&how, &(segment){values, result, length}, 1);
  return result;
}

static void widen(const void *values, halay_dtype dtype, size_t first, size_t length, double *to) {
  reduce_spec how = conversion(dtype, HALAY_F64, 1);
  cpu_convert(&how, &(segment){(const char *)values + first * dtype_bytes(dtype), to, length}, 1);
}

/* Only a finite value that became infinite is refused, since masks hold infinities on purpose. */
static halay_status check_range(const halay_param *param, const void *stored,
                                halay_dtype stored_type, const void *values) {
  if (param->dtype == HALAY_F64 || cpu_all_finite(values, param->dtype, param->length))
    return HALAY_OK;
  double before[256];
  double after[LENGTH(before)];
  for (size_t first = 0; first < param->length; first += LENGTH(before)) {
    size_t length = min_size(LENGTH(before), param->length - first);
    widen(stored, stored_type, first, length, before);
    widen(values, param->dtype, first, length, after);
    for (size_t i = 0; i < length; i++)
      if (isfinite(before[i]) && !isfinite(after[i]))
        return FAIL(HALAY_ERROR_FILE, "tensor '%s' has values beyond the range of %s, such as %g",
                    param->name, dtype_name(param->dtype), before[i]);
  }
  return HALAY_OK;
}

static halay_status convert(const halay_param *param, halay_dtype stored_type,
                            staged_tensor *staged) {
  void *stored = staged->values;
  if (param->kind != PARAM_VARIABLE && slot_name(param, SLOT_MASTER)) {
    staged->master = converted(stored, stored_type, HALAY_F32, param->length);
    if (!staged->master) return OUT_OF_MEMORY("reading weights");
  }
  if (stored_type == param->dtype) return HALAY_OK;
  staged->values = converted(stored, stored_type, param->dtype, param->length);
  halay_status status = staged->values ? check_range(param, stored, stored_type, staged->values)
                                       : OUT_OF_MEMORY("reading weights");
  free(stored);
  return status;
}

halay_status weights_read_tensor(staged_weights *self, const halay_param *param,
                                 const safetensors *file, const char *stored_name) {
  staged_tensor *staged = &self->tensors[param->index];
  stored_tensor tensor;
  TRY(safetensors_find(file, stored_name, &tensor));
  TRY(prefix_error(file->path, weights_check_spec(param, &tensor.spec, self->converts)));
  if (staged->values)
    return FAIL(HALAY_ERROR_FILE, "%.2000s has tensor '%s', and so has another file", file->path,
                param->name);
  staged->values = malloc(tensor.bytes + 1);
  if (!staged->values) return OUT_OF_MEMORY("reading weights");
  TRY(safetensors_read(file, &tensor, 0, tensor.spec.length, staged->values));
  return self->converts ? prefix_error(file->path, convert(param, tensor.spec.dtype, staged))
                        : HALAY_OK;
}

halay_status weights_check_complete(const staged_weights *self, const char *path) {
  for (size_t i = 0; i < self->optimizer->model.params.count; i++)
    if (!self->tensors[i].values)
      return FAIL(HALAY_ERROR_FILE, "%.2000s has no tensor '%s'", path,
                  halay_param_name(self->optimizer->model.params.items[i]));
  return HALAY_OK;
}

halay_status weights_install(const staged_weights *self) {
  for (size_t i = 0; i < self->optimizer->model.params.count; i++) {
    halay_param *param = self->optimizer->model.params.items[i];
    const staged_tensor *staged = &self->tensors[i];
    if (staged->values)
      TRY(memory_write(self->optimizer, param->data, staged->values, param_bytes(param)));
    if (!staged->master) continue;
    TRY(state_install(param, SLOT_MASTER, staged->master));
    state_drop_written(param, SLOT_MASTER);
  }
  return HALAY_OK;
}

void weights_free(staged_weights *self) {
  for (size_t i = 0; self->tensors && i < self->optimizer->model.params.count; i++) {
    free(self->tensors[i].values);
    free(self->tensors[i].master);
  }
  free(self->tensors);
}
