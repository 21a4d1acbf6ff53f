/* Also halay_optimizer_load_weights. */
#include "runtime/checkpoint/weights.h"

#include "core/dtype.h"
#include "core/sized_struct.h"
#include "kernels/cpu/elements.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/memory.h"
#include "runtime/replicas.h"
#include "runtime/shapes.h"
#include "runtime/state.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

halay_status weights_check_form(const halay_param *param, const tensor_form *form, bool converts) {
  bool is_convertible = converts && form->dtype <= HALAY_F64 && param->dtype <= HALAY_F64;
  if ((form->dtype == param->dtype || is_convertible) && form->ndim == param->ndim &&
      memcmp(form->shape, param->shape, (size_t)form->ndim * sizeof *form->shape) == 0)
    return HALAY_OK;
  char shapes[2][SHAPE_TEXT_BYTES];
  return FAIL(HALAY_ERROR_FILE, "tensor '%s' is %s %s there, but %s %s here", param->name,
              dtype_is_valid(form->dtype) ? dtype_name(form->dtype) : "of an unknown type",
              shape_text(form->shape, form->ndim, shapes[0]), dtype_name(param->dtype),
              shape_text(param->shape, param->ndim, shapes[1]));
}

halay_status weights_begin(staged_weights *self) {
  self->tensors = calloc(self->optimizer->params.count, sizeof *self->tensors);
  return self->tensors ? HALAY_OK : OUT_OF_MEMORY("reading weights");
}

/* NULL if memory is short. */
static void *converted(const void *values, halay_dtype from, halay_dtype to, size_t length) {
  void *result = malloc(length * dtype_bytes(to) + 1);
  formula how = plain_copy(from);
  how.to = to;
  if (result) cpu_convert(&how, &(segment){values, result, length}, 1);
  return result;
}

static bool is_all_finite(const void *values, halay_dtype dtype, size_t length) {
  if (dtype != HALAY_F64) return cpu_all_finite(values, dtype, length);
  for (size_t i = 0; i < length; i++)
    if (!isfinite(((const double *)values)[i])) return false;
  return true;
}

static halay_status convert(const halay_param *param, halay_dtype stored_type,
                            staged_tensor *staged) {
  void *stored = staged->values;
  bool has_master = param->kind != PARAM_VARIABLE && has_slot(param, SLOT_MASTER);
  if (has_master) staged->master = converted(stored, stored_type, HALAY_F32, param->length);
  if (stored_type != param->dtype) {
    bool was_finite = is_all_finite(stored, stored_type, param->length);
    staged->values = converted(stored, stored_type, param->dtype, param->length);
    free(stored);
    if (was_finite && staged->values && !is_all_finite(staged->values, param->dtype, param->length))
      return FAIL(HALAY_ERROR_FILE, "tensor '%s' has values beyond the range of %s", param->name,
                  dtype_name(param->dtype));
  }
  return staged->values && (staged->master || !has_master) ? HALAY_OK
                                                           : OUT_OF_MEMORY("reading weights");
}

static halay_status stage_tensor(void *user, const safetensors *file, const stored_tensor *tensor) {
  staged_weights *self = user;
  size_t skipped = self->prefix ? strlen(self->prefix) : 0;
  bool has_prefix = skipped == 0 || strncmp(tensor->name, self->prefix, skipped) == 0;
  const halay_param *param =
      has_prefix ? halay_optimizer_find(self->optimizer, tensor->name + skipped) : NULL;
  if (!param) snprintf(self->stranger, sizeof self->stranger, "%s", tensor->name);
  if (!param) return HALAY_OK;
  staged_tensor *staged = &self->tensors[param->index];
  TRY(failing_in(file->path, weights_check_form(param, &tensor->form, self->converts)));
  if (staged->values)
    return FAIL(HALAY_ERROR_FILE, "%.2000s has tensor '%s', and so has another file", file->path,
                param->name);
  staged->values = malloc(tensor->bytes + 1);
  if (!staged->values) return OUT_OF_MEMORY("reading weights");
  TRY(safetensors_read(file, tensor, 0, tensor->length, staged->values));
  return self->converts ? failing_in(file->path, convert(param, tensor->form.dtype, staged))
                        : HALAY_OK;
}

halay_status weights_read_file(staged_weights *self, const char *path) {
  return safetensors_visit(path, stage_tensor, self);
}

halay_status weights_check_complete(const staged_weights *self, const char *path) {
  for (size_t i = 0; i < self->optimizer->params.count; i++)
    if (!self->tensors[i].values)
      return FAIL(HALAY_ERROR_FILE, "%.2000s has no tensor '%.200s%s'%s%s", path,
                  self->prefix ? self->prefix : "",
                  halay_param_name(self->optimizer->params.items[i]),
                  self->stranger[0] ? "; among its other names is " : "", self->stranger);
  return HALAY_OK;
}

halay_status weights_install(const staged_weights *self) {
  for (size_t i = 0; i < self->optimizer->params.count; i++) {
    halay_param *param = self->optimizer->params.items[i];
    const staged_tensor *staged = &self->tensors[i];
    if (staged->values)
      TRY(memory_write(self->optimizer, param->data, staged->values, param_bytes(param)));
    if (!staged->master) continue;
    TRY(state_install(param, SLOT_MASTER, staged->master));
    free(param->written_state[SLOT_MASTER]);
    param->written_state[SLOT_MASTER] = NULL;
  }
  return HALAY_OK;
}

void weights_free(staged_weights *self) {
  for (size_t i = 0; self->tensors && i < self->optimizer->params.count; i++) {
    free(self->tensors[i].values);
    free(self->tensors[i].master);
  }
  free(self->tensors);
}

/* ---- Initial weights. */

/* Reads the files that hold this model's tensors. */
static halay_status read_listed_files(staged_weights *self, const char *folder,
                                      const char *index_path, json_t *index) {
  json_t *files = NULL;
  TRY(failing_in(index_path, json_take(index, "{so}", "weight_map", &files)));
  for (size_t i = 0; i < self->optimizer->params.count; i++) {
    char tensor[2 * HALAY_MAX_NAME_BYTES];
    snprintf(tensor, sizeof tensor, "%s%s", self->prefix ? self->prefix : "",
             halay_param_name(self->optimizer->params.items[i]));
    const char *name = json_string_value(json_object_get(files, tensor));
    char path[PATH_MAX];
    if (!name || self->tensors[i].values) continue;
    if (strchr(name, '/'))
      return FAIL(HALAY_ERROR_FILE, "%.2000s lists '%.200s', which is outside its folder",
                  index_path, name);
    TRY(path_join(folder, name, path));
    TRY(weights_read_file(self, path));
    if (!self->tensors[i].values)
      return FAIL(HALAY_ERROR_FILE, "%.2000s has no tensor '%.1100s', though its index says so",
                  path, tensor);
  }
  return HALAY_OK;
}

static halay_status verify_if_checkpoint(const staged_weights *self, const char *folder) {
  char path[PATH_MAX];
  json_t *manifest = NULL;
  TRY(folder_refuse_as_checkpoint(folder));
  TRY(path_join(folder, MANIFEST_FILE, path));
  if (!manifest_is_there(path)) return HALAY_OK;
  halay_status status = manifest_read(path, &manifest);
  if (status == HALAY_OK)
    status = manifest_verify_files(manifest, folder, self->optimizer->context->layout, "weights");
  json_decref(manifest);
  return status;
}

static halay_status read_folder(staged_weights *self, const char *folder) {
  char path[PATH_MAX];
  TRY(verify_if_checkpoint(self, folder));
  TRY(path_join(folder, WEIGHTS_INDEX_FILE, path));
  if (!path_exists(path)) {
    TRY(path_join(folder, WEIGHTS_FILE, path));
    return weights_read_file(self, path);
  }
  json_t *index = NULL;
  TRY(json_file_read(path, &index));
  halay_status status = read_listed_files(self, folder, path, index);
  json_decref(index);
  return status;
}

static halay_status read_weights(staged_weights *self, const char *call, const char *path,
                                 const halay_weights_options *options) {
  halay_weights_options given;
  REQUIRE_IN(call, path);
  TRY(sized_struct_read("halay_weights_options", options, &given, sizeof given));
  TRY(checkpoints_check_moment(self->optimizer, call));
  self->prefix = given.prefix;
  TRY(weights_begin(self));
  TRY(path_is_folder(path) ? read_folder(self, path) : weights_read_file(self, path));
  /* A file that has none of the names is surely not what was meant. */
  for (size_t i = 0; given.allows_missing && i < self->optimizer->params.count; i++)
    if (self->tensors[i].values) return HALAY_OK;
  return weights_check_complete(self, path);
}

static halay_status load_weights(halay_optimizer *optimizer, const char *call, const char *path,
                                 const halay_weights_options *options) {
  staged_weights staged = {optimizer, .converts = true};
  halay_status status = optimizer_agree(
      optimizer, (proposal){.call = call, .status = read_weights(&staged, call, path, options)});
  if (status == HALAY_OK) status = weights_install(&staged);
  /* Each rank may have read its own copy. */
  if (status == HALAY_OK) replicas_mark_all(optimizer, true);
  weights_free(&staged);
  return status;
}

halay_status halay_optimizer_load_weights(halay_optimizer *optimizer, const char *path,
                                          const halay_weights_options *options) {
  REQUIRE(optimizer);
  RETURN_IN_TURN(optimizer->context, load_weights(optimizer, __func__, path, options));
}
