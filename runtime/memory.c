/* Also the public calls of device.h that copy, wait and choose the stream. */
#include "runtime/memory.h"

#include "core/containers/hash.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/gpu/workspace.h"

#include <halay/device.h>
#include <stdlib.h>
#include <string.h>

halay_status memory_write(const halay_optimizer *optimizer, void *to, const void *host,
                          size_t bytes) {
  gpu_context *gpu = optimizer->context->gpu;
  if (gpu) return gpu_upload(gpu, to, host, bytes, optimizer->stream);
  if (bytes > 0) memmove(to, host, bytes);
  return HALAY_OK;
}

halay_status memory_read(const halay_optimizer *optimizer, void *host, const void *from,
                         size_t bytes) {
  gpu_context *gpu = optimizer->context->gpu;
  if (gpu) return gpu_download(gpu, host, from, bytes, optimizer->stream);
  if (bytes > 0) memmove(host, from, bytes);
  return HALAY_OK;
}

uint64_t memory_hash(const halay_optimizer *optimizer, const void *memory, size_t bytes) {
  gpu_context *gpu = optimizer->context->gpu;
  return gpu ? gpu_hash(gpu, memory, bytes, optimizer->stream) : hash_bytes(memory, bytes, 0);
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
  TRY(comm_check(context->comm));
  if (is_right) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s: the %zu bytes at %p are not in the memory of GPU %d", call,
              bytes, memory, halay_gpu_index(context));
}

static bool overlaps(const void *tensor, const halay_param *param, const void *memory,
                     size_t bytes) {
  return (uintptr_t)memory < (uintptr_t)tensor + param_bytes(param) &&
         (uintptr_t)tensor < (uintptr_t)memory + bytes;
}

/* An empty tensor may point into another, so it is sorted to the front. */
static uintptr_t start_of(const halay_param *param) {
  return param->length > 0 ? (uintptr_t)param->data : 0;
}

static int compare_starts(const void *a, const void *b) {
  uintptr_t left = start_of(*(void *const *)a);
  uintptr_t right = start_of(*(void *const *)b);
  return (left > right) - (left < right);
}

static halay_status sort_by_address(halay_optimizer *optimizer) {
  list *sorted = &optimizer->by_address;
  size_t committed = optimizer->work.plan.tensor_count;
  if (sorted->count == committed) return HALAY_OK;
  TRY(list_make_room(sorted, committed - sorted->count));
  while (sorted->count < committed) list_append(sorted, trained_at(optimizer, sorted->count));
  qsort(sorted->items, sorted->count, sizeof *sorted->items, compare_starts);
  return HALAY_OK;
}

/* The last tensor that starts at or before `address`, or 0. */
static size_t search(const list *sorted, uintptr_t address) {
  size_t low = 0;
  for (size_t high = sorted->count; high - low > 1;) {
    size_t middle = (low + high) / 2;
    *(start_of(sorted->items[middle]) > address ? &high : &low) = middle;
  }
  return low;
}

halay_status memory_prepare_to_overwrite(halay_optimizer *optimizer, const char *call,
                                         const void *memory, size_t bytes) {
  if (bytes == 0) return HALAY_OK;
  for (size_t i = 0; optimizer->has_ready_tensors && i < optimizer->trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    if (param->is_ready && overlaps(param->grad, param, memory, bytes))
      return FAIL(HALAY_ERROR_ORDER, "%s: the gradient of '%s' has been marked ready", call,
                  param->name);
  }
  TRY(sort_by_address(optimizer));
  const list *sorted = &optimizer->by_address;
  for (size_t i = search(sorted, (uintptr_t)memory);
       i < sorted->count && start_of(sorted->items[i]) < (uintptr_t)memory + bytes; i++) {
    halay_param *param = sorted->items[i];
    if (!overlaps(param->data, param, memory, bytes)) continue;
    TRY(schedule_await_tensor(optimizer, param->tensor));
    TRY(halay_param_mark_written(param));
  }
  return HALAY_OK;
}

halay_status halay_upload(halay_optimizer *optimizer, void *to, const void *host, size_t bytes) {
  TRY(check_copy(__func__, optimizer, host, to, bytes));
  TRY(memory_prepare_to_overwrite(optimizer, __func__, to, bytes));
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
  TRY(comm_check(param->optimizer->context->comm));
  if (param->kind == PARAM_VARIABLE || !param->is_committed) return HALAY_OK;
  return schedule_await_tensor(param->optimizer, param->tensor);
}

/* A program may leave out the tensors that a batch does not use, so one wait is taken as proof that
 * it knows the rule. */
halay_status memory_check_awaited(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  bool has_no_samples = optimizer->has_sample_weight && optimizer->sample_weight == 0;
  if (!work->overlaps_forward || !schedule_has_unawaited(optimizer) ||
      work->on_gpu->first_unawaited_bucket > 0 || has_no_samples || optimizer->has_joined)
    return HALAY_OK;
  for (size_t i = 0; i < optimizer->trained.count; i++)
    if (trained_at(optimizer, i)->has_grad)
      return FAIL(HALAY_ERROR_ORDER,
                  "halay_step: no halay_param_wait has followed halay_step_async, so the gradient "
                  "of '%s' may come from weights that were still arriving",
                  trained_at(optimizer, i)->name);
  return HALAY_OK;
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
