/* Also the public calls of device.h that copy, wait and choose the stream. */
#include "runtime/memory.h"

#include "core/hash.h"
#include "runtime/gpu/schedule.h"

#include <halay/device.h>
#include <string.h>

halay_status memory_write(const halay_optimizer *optimizer, void *to, const void *host,
                          size_t bytes) {
  gpu *card = optimizer->context->gpu;
  if (card) return gpu_upload(card, to, host, bytes, optimizer->stream);
  if (bytes > 0) memmove(to, host, bytes);
  return HALAY_OK;
}

halay_status memory_read(const halay_optimizer *optimizer, void *host, const void *from,
                         size_t bytes) {
  gpu *card = optimizer->context->gpu;
  if (card) return gpu_download(card, host, from, bytes, optimizer->stream);
  if (bytes > 0) memmove(host, from, bytes);
  return HALAY_OK;
}

uint64_t memory_hash(const halay_optimizer *optimizer, const void *memory, size_t bytes) {
  gpu *card = optimizer->context->gpu;
  return card ? gpu_hash(card, memory, bytes, optimizer->stream) : hash_bytes(memory, bytes, 0);
}

bool memory_is_on_device(const halay_context *context, const void *memory) {
  return !context->gpu || context->gpu->device->holds(context->gpu->device, memory);
}

static halay_status check_copy(const char *call, const halay_optimizer *optimizer, const void *host,
                               const void *memory, size_t bytes) {
  REQUIRE_IN(call, optimizer);
  halay_context *context = optimizer->context;
  TRY(context_begin_call(context, call));
  if (bytes == 0) return HALAY_OK;
  REQUIRE_IN(call, host);
  if (!memory) return FAIL(HALAY_ERROR_ARGUMENT, "%s: the device's pointer is NULL", call);
  if (context->gpu && memory_is_on_device(context, host))
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: 'host' points into the GPU's memory", call);
  bool is_right = memory_is_on_device(context, memory) &&
                  memory_is_on_device(context, (const char *)memory + bytes - 1);
  TRY(set_check(context->set));
  if (is_right) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s: the %zu bytes at %p are not in the memory of GPU %d", call,
              bytes, memory, halay_gpu_index(context));
}

static bool overlaps(const void *tensor, const halay_param *param, const void *memory,
                     size_t bytes) {
  return (uintptr_t)memory < (uintptr_t)tensor + param_bytes(param) &&
         (uintptr_t)tensor < (uintptr_t)memory + bytes;
}

/* Other memory, such as the next batch, need not wait for any weights. */
static halay_status prepare_to_overwrite(halay_optimizer *optimizer, const void *memory,
                                         size_t bytes) {
  if (!optimizer->has_ready_tensors && !schedule_has_unawaited(optimizer)) return HALAY_OK;
  for (size_t i = 0; i < optimizer->work.plan.tensor_count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    if (overlaps(param->data, param, memory, bytes)) TRY(schedule_await_tensor(optimizer, i));
    if (param->is_ready && overlaps(param->grad, param, memory, bytes))
      return FAIL(HALAY_ERROR_ORDER, "halay_upload: the gradient of '%s' has been marked ready",
                  param->name);
  }
  return HALAY_OK;
}

halay_status halay_upload(halay_optimizer *optimizer, void *to, const void *host, size_t bytes) {
  TRY(check_copy(__func__, optimizer, host, to, bytes));
  TRY(prepare_to_overwrite(optimizer, to, bytes));
  return memory_write(optimizer, to, host, bytes);
}

halay_status halay_download(halay_optimizer *optimizer, void *host, const void *from,
                            size_t bytes) {
  TRY(check_copy(__func__, optimizer, host, from, bytes));
  TRY(schedule_await_all(optimizer));
  return memory_read(optimizer, host, from, bytes);
}

halay_status halay_synchronize(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(context_begin_call(optimizer->context, __func__));
  TRY(schedule_await_all(optimizer));
  return optimizer->context->gpu ? gpu_finish(optimizer->context->gpu, optimizer->stream)
                                 : HALAY_OK;
}

halay_status halay_param_wait(halay_param *param) {
  REQUIRE(param);
  TRY(set_check(param->optimizer->context->set));
  if (param->kind == PARAM_VARIABLE || !param->is_committed) return HALAY_OK;
  return schedule_await_tensor(param->optimizer, param->tensor);
}

halay_status halay_optimizer_set_stream(halay_optimizer *optimizer, void *stream) {
  REQUIRE(optimizer);
  TRY(set_check(optimizer->context->set));
  if (!optimizer->context->gpu) return HALAY_OK;
  TRY(gpu_order(optimizer->context->gpu, stream, optimizer->stream));
  optimizer->stream = stream;
  return HALAY_OK;
}
