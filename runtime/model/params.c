#include "runtime/model/params.h"

#include "core/device/dtype.h"
#include "runtime/model/patterns.h"
#include "runtime/model/shapes.h"

#include <limits.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

size_t param_bytes(const halay_param *param) { return param->length * dtype_bytes(param->dtype); }

static int compare_names(const void *a, const void *b) {
  return strcmp(((const halay_param *)a)->name, ((const halay_param *)b)->name);
}

static halay_param *lookup(const halay_optimizer *optimizer, const char *name) {
  void *node =
      tfind(&(halay_param){.name = (char *)name}, &optimizer->model.params_by_name, compare_names);
  return node ? *(halay_param **)node : NULL;
}

static halay_status check_name(const halay_optimizer *optimizer, const char *name) {
  if (name[0] == '\0') return FAIL(HALAY_ERROR_ARGUMENT, "a tensor's name is empty");
  if (strlen(name) > HALAY_MAX_NAME_BYTES)
    return FAIL(HALAY_ERROR_ARGUMENT, "the tensor name '%.60s...' is longer than %d bytes", name,
                HALAY_MAX_NAME_BYTES);
  if (lookup(optimizer, name))
    return FAIL(HALAY_ERROR_ARGUMENT, "there is already a tensor named '%s'", name);
  return HALAY_OK;
}

static halay_status check_type_and_memory(const halay_param *param) {
  if (!dtype_is_valid(param->dtype))
    return FAIL(HALAY_ERROR_ARGUMENT, "tensor '%s' has the unknown dtype %d", param->name,
                (int)param->dtype);
  if (param->kind != PARAM_VARIABLE && param->dtype > HALAY_BF16)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "tensor '%s' is %s, but only float32, float16 and bfloat16 can be trained",
                param->name, dtype_name(param->dtype));
  bool borrows = param->optimizer->layout.borrows_gradients;
  if (borrows && param->grad)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "the optimizer borrows gradients, so adopt '%s' with a NULL one", param->name);
  if (param->kind == PARAM_ADOPTED && param->length > 0 &&
      (!param->data || (!param->grad && !borrows)))
    return FAIL(HALAY_ERROR_ARGUMENT, "the %s of adopted tensor '%s' is NULL",
                param->data ? "gradient" : "data", param->name);
  return HALAY_OK;
}

halay_status param_check_memory(const halay_param *param, const void *memory, const char *part) {
  if ((uintptr_t)memory % dtype_bytes(param->dtype) != 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "the memory of tensor '%s' is not aligned for %s",
                param->name, dtype_name(param->dtype));
  halay_context *context = param->optimizer->context;
  if (!memory || param->length == 0 || context_device_holds(context, memory)) return HALAY_OK;
  TRY(comm_check(context->comm));
  return FAIL(HALAY_ERROR_ARGUMENT, "the %s of tensor '%s' is not in the memory of GPU %d", part,
              param->name, context->gpu->device->index);
}

halay_status param_check_shape(const halay_param *param) {
  if (param->kind == PARAM_VARIABLE || !takes_matrices(algorithm_of(param))) return HALAY_OK;
  /* A BLAS counts in ints. */
  if (param->ndim == 2 && param->length <= INT_MAX) return HALAY_OK;
  char shape[SHAPE_TEXT_BYTES];
  return FAIL(HALAY_ERROR_ARGUMENT,
              "tensor '%s' has the shape %s, but %s takes only matrices%s; move it to a group from "
              "halay_optimizer_add_preset_group",
              param->name, shape_text(param->shape, param->ndim, shape), algorithm_of(param)->name,
              param->ndim == 2 ? " of fewer than 2^31 elements" : "");
}

static void free_param(void *item) {
  halay_param *param = item;
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) free(param->layout.written_state[slot]);
  const allocator *where = allocator_of(param->optimizer);
  if (param->owns_data) where->release(where, param->data, param_bytes(param));
  free(param->name);
  free(param);
}

halay_status param_allocate_variable(halay_param *param) {
  if (param->kind != PARAM_VARIABLE || param->data) return HALAY_OK;
  const allocator *where = allocator_of(param->optimizer);
  TRY(where->allocate(where, param_bytes(param), param->name, &param->data));
  param->owns_data = true;
  return HALAY_OK;
}

void param_point_at(halay_param *param, void *data, void *grad) {
  param->data = data;
  param->grad = grad;
}

void param_commit(halay_param *param, void *data, void *grad) {
  param_point_at(param, data, grad);
  param->optimizer->model.committed = param->index + 1;
}

static void keep(void *item) { (void)item; }

void params_free(halay_optimizer *optimizer) {
  tdestroy(optimizer->model.params_by_name, keep);
  tdestroy(optimizer->model.by_address, free);
  list_clear(&optimizer->model.trained, NULL);
  list_clear(&optimizer->model.params, free_param);
}

static halay_status append_param(halay_optimizer *optimizer, halay_param *param) {
  TRY(list_append(&optimizer->model.params, param));
  if (param->kind != PARAM_VARIABLE) TRY(list_append(&optimizer->model.trained, param));
  if (!tsearch(param, &optimizer->model.params_by_name, compare_names))
    return OUT_OF_MEMORY("a tensor");
  return HALAY_OK;
}

/* `fields` has the caller's name, kind, dtype, ndim and pointers. */
static halay_status add(const char *call, halay_optimizer *optimizer, halay_param fields,
                        const int64_t *shape, halay_param **result) {
  const char *name = fields.name;
  if (result) *result = NULL;
  REQUIRE_IN(call, optimizer);
  REQUIRE_IN(call, name);
  TRY(batch_check_empty(&optimizer->batch, call));
  fields.optimizer = optimizer;
  TRY(check_name(optimizer, name));
  TRY(shape_read("tensor", name, shape, fields.ndim, fields.shape, &fields.length));
  TRY(check_type_and_memory(&fields));
  TRY(param_check_memory(&fields, fields.data, "data"));
  TRY(param_check_memory(&fields, fields.grad, "gradient"));

  halay_param *param = malloc(sizeof *param);
  if (!param) return OUT_OF_MEMORY("a tensor");
  *param = fields;
  param->name = strdup(name);
  param->group = group_at(optimizer, 0);
  param->index = optimizer->model.params.count;
  param->tensor = optimizer->model.trained.count;
  halay_status status = param->name ? append_param(optimizer, param) : OUT_OF_MEMORY("a tensor");
  if (status != HALAY_OK) {
    list_remove(&optimizer->model.params, param);
    list_remove(&optimizer->model.trained, param);
    free_param(param);
    return status;
  }
  patterns_apply(param);
  if (result) *result = param;
  return HALAY_OK;
}

halay_status halay_optimizer_add(halay_optimizer *optimizer, const char *name, halay_dtype dtype,
                                 const int64_t *shape, int ndim, halay_param **param) {
  halay_param fields = {.name = (char *)name, .kind = PARAM_OWNED, .dtype = dtype, .ndim = ndim};
  return add(__func__, optimizer, fields, shape, param);
}

halay_status halay_optimizer_adopt(halay_optimizer *optimizer, const char *name, halay_dtype dtype,
                                   const int64_t *shape, int ndim, void *data, void *grad,
                                   halay_param **param) {
  halay_param fields = {.name = (char *)name,
                        .kind = PARAM_ADOPTED,
                        .dtype = dtype,
                        .ndim = ndim,
                        .data = data,
                        .grad = grad};
  return add(__func__, optimizer, fields, shape, param);
}

halay_status halay_optimizer_add_variable(halay_optimizer *optimizer, const char *name,
                                          halay_dtype dtype, const int64_t *shape, int ndim,
                                          void *data, halay_param **param) {
  halay_param fields = {.name = (char *)name, .kind = PARAM_VARIABLE, .dtype = dtype, .ndim = ndim};
  fields.data = data;
  return add(__func__, optimizer, fields, shape, param);
}

halay_status halay_optimizer_roll_back(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  list *params = &optimizer->model.params;
  while (params->count > optimizer->model.committed) {
    halay_param *last = params->items[--params->count];
    optimizer->model.trained.count -= last->kind != PARAM_VARIABLE;
    tdelete(last, &optimizer->model.params_by_name, compare_names);
    free_param(last);
  }
  optimizer->model.assignment_digest = 0;
  return HALAY_OK;
}

halay_param *halay_optimizer_find(const halay_optimizer *optimizer, const char *name) {
  REQUIRE_OR(optimizer, NULL);
  REQUIRE_OR(name, NULL);
  halay_param *param = lookup(optimizer, name);
  if (!param) halay_fail(HALAY_ERROR_ARGUMENT, "there is no tensor named '%s'", name);
  return param;
}

halay_param *halay_optimizer_param(const halay_optimizer *optimizer, size_t index) {
  REQUIRE_OR(optimizer, NULL);
  if (index < optimizer->model.params.count) return optimizer->model.params.items[index];
  halay_fail(HALAY_ERROR_ARGUMENT, "there is no tensor %zu; the optimizer has %zu", index,
             optimizer->model.params.count);
  return NULL;
}

size_t halay_optimizer_param_count(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, 0);
  return optimizer->model.params.count;
}

const char *halay_param_name(const halay_param *param) {
  REQUIRE_OR(param, NULL);
  return param->name;
}

int64_t halay_param_length(const halay_param *param) {
  REQUIRE_OR(param, -1);
  return (int64_t)param->length;
}

static void *once_committed(const halay_param *param, void *memory) {
  if (!memory && !is_committed(param))
    halay_fail(HALAY_ERROR_ORDER, "tensor '%s' has no memory until halay_optimizer_commit",
               param->name);
  return memory;
}

void *halay_param_data(const halay_param *param) {
  REQUIRE_OR(param, NULL);
  return once_committed(param, param->data);
}

void *halay_param_grad(const halay_param *param) {
  if (param_check_trained(param, __func__) != HALAY_OK) return NULL;
  return once_committed(param, param->grad);
}

halay_status param_check_trained(const halay_param *param, const char *call) {
  REQUIRE_IN(call, param);
  if (param->kind != PARAM_VARIABLE) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s: '%s' is a variable, which is not trained", call,
              param->name);
}
