/* This file also has the public calls of device.h that copy, wait and choose the stream. */
#include "runtime/memory.h"

#include "core/containers/hash.h"
#include "runtime/model/addresses.h"

#include <halay/device.h>
#include <string.h>

halay_status memory_write(const halay_optimizer *optimizer, void *to, const void *host,
                          size_t bytes) {
  gpu_context *gpu = optimizer->context->gpu;
  if (gpu) return gpu_upload(gpu, to, host, bytes, optimizer->stream);
  if (bytes > 0 && to != host) memmove(to, host, bytes);
  return HALAY_OK;
}

halay_status memory_read(const halay_optimizer *optimizer, void *host, const void *from,
                         size_t bytes) {
  gpu_context *gpu = optimizer->context->gpu;
  if (gpu) return gpu_download(gpu, host, from, bytes, optimizer->stream);
  if (bytes > 0 && from != host) memmove(host, from, bytes);
  return HALAY_OK;
}

uint64_t memory_hash(const halay_optimizer *optimizer, const void *memory, size_t bytes) {
  gpu_context *gpu = optimizer->context->gpu;
  return gpu ? gpu_hash(gpu, memory, bytes, optimizer->stream) : hash_bytes(memory, bytes, 0);
}

halay_status memory_await_copy(const halay_optimizer *optimizer, event_handle copied) {
  return copied ? gpu_await(optimizer->context->gpu, copied) : HALAY_OK;
}

static halay_status await_blocks(halay_optimizer *optimizer, size_t end) {
  const step_executor *executor = optimizer->executor;
  return executor->await_weights ? executor->await_weights(optimizer, end) : HALAY_OK;
}

halay_status memory_await_weights(halay_optimizer *optimizer) {
  return await_blocks(optimizer, SIZE_MAX);
}

static halay_status check_copy(const char *call, const halay_optimizer *optimizer, const void *host,
                               const void *memory, size_t bytes) {
  REQUIRE_IN(call, optimizer);
  halay_context *context = optimizer->context;
  TRY(context_begin_call(context, call));
  if (bytes == 0) return HALAY_OK;
  REQUIRE_IN(call, host);
  if (!memory) return FAIL(HALAY_ERROR_ARGUMENT, "%s: the device's pointer is NULL", call);
  if (context->gpu && context_device_holds(context, host))
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: 'host' points into the GPU's memory", call);
  bool is_right = context_device_holds(context, memory) &&
                  context_device_holds(context, (const char *)memory + bytes - 1);
  TRY(comm_check(context->comm));
  if (is_right) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s: the %zu bytes at %p are not in the memory of GPU %d", call,
              bytes, memory, halay_gpu_index(context));
}

static halay_status await_tensor(halay_param *param) {
  const kernel_tensor *planned = &param->optimizer->layout.plan.tensors[param->tensor];
  return await_blocks(param->optimizer, planned->first_block + planned->block_count);
}

static halay_status check_not_ready(halay_param *param, bool is_gradient, const char *call) {
  if (!is_gradient || !param->batch.is_ready) return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER, "%s: the gradient of '%s' has been marked ready", call,
              param->name);
}

static halay_status await_and_mark(halay_param *param, bool is_gradient, const char *call) {
  (void)call;
  if (is_gradient || param->kind == PARAM_VARIABLE) return HALAY_OK;
  TRY(await_tensor(param));
  return halay_param_mark_written(param);
}

halay_status memory_prepare_to_overwrite(halay_optimizer *optimizer, const char *call,
                                         const void *memory, size_t bytes) {
  TRY(addresses_visit(&optimizer->model, memory, bytes, check_not_ready, call));
  return addresses_visit(&optimizer->model, memory, bytes, await_and_mark, call);
}

halay_status halay_upload(halay_optimizer *optimizer, void *to, const void *host, size_t bytes) {
  TRY(check_copy(__func__, optimizer, host, to, bytes));
  TRY(memory_prepare_to_overwrite(optimizer, __func__, to, bytes));
  return memory_write(optimizer, to, host, bytes);
}

halay_status halay_download(halay_optimizer *optimizer, void *host, const void *from,
                            size_t bytes) {
  TRY(check_copy(__func__, optimizer, host, from, bytes));
  TRY(memory_await_weights(optimizer));
  return memory_read(optimizer, host, from, bytes);
}

halay_status halay_synchronize(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  TRY(context_begin_call(optimizer->context, __func__));
  TRY(memory_await_weights(optimizer));
  return optimizer->context->gpu ? gpu_finish(optimizer->context->gpu, optimizer->stream)
                                 : HALAY_OK;
}

halay_status halay_param_wait(halay_param *param) {
  REQUIRE(param);
  TRY(comm_check(param->optimizer->context->comm));
  return param->kind == PARAM_VARIABLE || !is_committed(param) ? HALAY_OK : await_tensor(param);
}

halay_status halay_optimizer_set_stream(halay_optimizer *optimizer, void *stream) {
  REQUIRE(optimizer);
  TRY(comm_check(optimizer->context->comm));
  if (!optimizer->context->gpu) return HALAY_OK;
  if (stream_is_per_thread(stream))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "%s: cudaStreamPerThread is another stream on Halay's own thread; create a stream",
                __func__);
  TRY(gpu_order(optimizer->context->gpu, stream, optimizer->stream));
  optimizer->stream = stream;
  return HALAY_OK;
}
