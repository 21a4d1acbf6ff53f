/* Scaling, testing and choosing between arrays of floats, on the host or a GPU. */
#include "core/device/dtype.h"
#include "core/os/float_mode.h"
#include "kernels/cpu/reduce.h"
#include "runtime/memory.h"

#include <inttypes.h>

typedef enum location { UNKNOWN, ON_HOST, ON_GPU } location;

/* Remembers where a call's arrays lie, since they must all be on the host or all on the GPU. */
typedef struct arrays_call {
  const char *name;
  halay_context *context;
  location where;
} arrays_call;

static size_t bytes_of(halay_array array) {
  return (size_t)array.length * dtype_bytes(array.dtype);
}

static halay_status check_array(arrays_call *call, const char *role, halay_array array) {
  if ((unsigned)array.dtype > HALAY_BF16)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: %s must be float32, float16 or bfloat16", call->name,
                role);
  if (array.length < 0 || array.length > INT64_MAX / 8)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: %s has the length %" PRId64, call->name, role,
                array.length);
  if (array.length == 0) return HALAY_OK;
  if (!array.data || (uintptr_t)array.data % dtype_bytes(array.dtype) != 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: %s is %s", call->name, role,
                array.data ? "not aligned for its type" : "NULL");
  bool has_gpu = call->context && call->context->gpu;
  if (has_gpu) TRY(comm_check(call->context->comm));
  location where = has_gpu && context_device_holds(call->context, array.data) ? ON_GPU : ON_HOST;
  if (call->where != UNKNOWN && call->where != where)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: some arrays are on the host, and some on the GPU",
                call->name);
  call->where = where;
  return HALAY_OK;
}

static halay_status check_array_pair(arrays_call *call, halay_array to, const char *role,
                                     halay_array from) {
  TRY(check_array(call, "'to'", to));
  TRY(check_array(call, role, from));
  if (to.length != from.length)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: 'to' has %" PRId64 " elements, but %s has %" PRId64,
                call->name, to.length, role, from.length);
  bool overlaps = (uintptr_t)to.data < (uintptr_t)from.data + bytes_of(from) &&
                  (uintptr_t)from.data < (uintptr_t)to.data + bytes_of(to);
  if (overlaps && (to.data != from.data || bytes_of(to) != bytes_of(from)))
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: 'to' and %s overlap", call->name, role);
  return HALAY_OK;
}

static halay_status convert(const arrays_call *call, halay_array to, halay_array from,
                            scale_factors by, void *stream) {
  const halay_context *context = call->context;
  for (size_t i = 0; context && i < context->optimizers.count; i++)
    TRY(memory_prepare_to_overwrite(context->optimizers.items[i], call->name, to.data,
                                    bytes_of(to)));
  reduce_spec how = {HALAY_SUM, from.dtype, to.dtype, 1, by.rest, by.power_of_two};
  segment elements = {from.data, to.data, (size_t)to.length};
  if (context && call->where == ON_GPU)
    return context->backend->convert(context->backend, &how, &elements, 1, stream);
  fenv_t saved_mode = float_mode_reset();
  cpu_convert(&how, &elements, 1);
  float_mode_restore(&saved_mode);
  return HALAY_OK;
}

halay_status halay_scale(halay_context *context, halay_array to, halay_array from, double scale,
                         void *stream) {
  arrays_call call = {__func__, context, UNKNOWN};
  TRY(loss_scale_check_value("the scale", scale));
  TRY(check_array_pair(&call, to, "'from'", from));
  return convert(&call, to, from, (scale_factors){1, scale}, stream);
}

halay_status halay_unscale(halay_context *context, halay_array to, halay_array from, double scale,
                           void *stream) {
  arrays_call call = {__func__, context, UNKNOWN};
  TRY(loss_scale_check_value("the scale", scale));
  TRY(check_array_pair(&call, to, "'from'", from));
  return convert(&call, to, from, loss_scale_factors((float)scale), stream);
}

halay_status halay_select(halay_context *context, halay_array to, bool condition, halay_array a,
                          halay_array b, void *stream) {
  arrays_call call = {__func__, context, UNKNOWN};
  TRY(check_array_pair(&call, to, "'a'", a));
  TRY(check_array_pair(&call, to, "'b'", b));
  if (a.dtype != to.dtype || b.dtype != to.dtype)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the arrays have different types", __func__);
  return convert(&call, to, condition ? a : b, (scale_factors){1, 1}, stream);
}

static halay_status all_finite_on_gpu(halay_context *context, const halay_array *arrays,
                                      size_t count, bool *is_finite, void *stream) {
  const allocator *device = context->backend->device;
  uint32_t flag = 0;
  TRY(device->zero(device, context->gpu->non_finite_flag, sizeof flag, stream));
  for (const halay_array *one = arrays; one < arrays + count; one++)
    TRY(context->backend->flag_non_finite(
        context->backend, one->dtype,
        (segment){one->data, context->gpu->non_finite_flag, (size_t)one->length}, stream));
  TRY(gpu_download(context->gpu, &flag, context->gpu->non_finite_flag, sizeof flag, stream));
  *is_finite = flag == 0;
  return HALAY_OK;
}

halay_status halay_all_finite(halay_context *context, const halay_array *arrays, size_t count,
                              bool *is_finite, void *stream) {
  REQUIRE(is_finite);
  if (count > 0) REQUIRE(arrays);
  arrays_call call = {__func__, context, UNKNOWN};
  for (size_t i = 0; i < count; i++) TRY(check_array(&call, "an array", arrays[i]));
  if (call.where == ON_GPU) return all_finite_on_gpu(context, arrays, count, is_finite, stream);
  *is_finite = true;
  for (size_t i = 0; i < count && *is_finite; i++)
    *is_finite = cpu_all_finite(arrays[i].data, arrays[i].dtype, (size_t)arrays[i].length);
  return HALAY_OK;
}
