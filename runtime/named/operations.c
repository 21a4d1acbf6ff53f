/* Submitting named collectives and waiting for them. */
#include "collectives/engine/progress.h"
#include "core/sized_struct.h"
#include "runtime/named/request.h"

typedef enum submit_mode { WITH_HANDLE, WITHOUT_HANDLE, AWAITED } submit_mode;

static halay_status submit(const char *call, halay_context *context, const halay_op *ops,
                           size_t count, submit_mode how, halay_handle **handle) {
  REQUIRE_IN(call, context);
  REQUIRE_IN(call, ops);
  TRY(comm_check(context->comm));
  bool has_callback = ops->size >= offsetof(halay_op, user) && ops->on_done;
  bool needs_outputs = how == AWAITED || (how == WITHOUT_HANDLE && !has_callback);
  TRY(request_read(call, context, ops, count, needs_outputs, handle));
  (*handle)->has_no_waiter = how == WITHOUT_HANDLE;
  halay_status status = engine_submit(context->engine, *handle, how == AWAITED);
  if (status == HALAY_OK && how != WITHOUT_HANDLE) return HALAY_OK;
  handle_release(*handle);
  *handle = NULL;
  return status;
}

halay_status halay_submit(halay_context *context, const halay_op *ops, size_t count,
                          halay_handle **handle) {
  halay_handle *unwanted = NULL;
  if (handle) *handle = NULL;
  return submit(__func__, context, ops, count, handle ? WITH_HANDLE : WITHOUT_HANDLE,
                handle ? handle : &unwanted);
}

halay_status halay_wait(halay_handle *handle) {
  REQUIRE(handle);
  TRY(handle_check_may_wait(handle, __func__));
  engine_wait(handle->engine, handle);
  TRY(handle_outcome(handle));
  return handle->event ? handle->device->wait(handle->device, handle->stream, handle->event)
                       : HALAY_OK;
}

halay_status halay_wait_unless_needed(halay_handle *handle, const char *name, bool *is_needed) {
  REQUIRE(handle);
  REQUIRE(name);
  REQUIRE(is_needed);
  TRY(handle_check_may_wait(handle, __func__));
  *is_needed = engine_wait_unless_needed(handle->engine, handle, name);
  return *is_needed ? HALAY_OK : halay_wait(handle);
}

halay_status halay_poll(halay_handle *handle, bool *is_done) {
  REQUIRE(handle);
  REQUIRE(is_done);
  *is_done = engine_poll(handle->engine, handle);
  return HALAY_OK;
}

halay_status halay_result(halay_handle *handle, size_t index, halay_op_result *result) {
  REQUIRE(handle);
  REQUIRE(result);
  TRY(sized_struct_check("halay_op_result", result));
  if (index >= handle->count)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: '%s' has %zu operation(s), so no number %zu", __func__,
                handle->name, handle->count, index);
  TRY(halay_wait(handle));
  const op_data *data = &handle->data[index];
  halay_op_result found = {.output = data->output, .rows = data->output_rows};
  if (has_ragged_rows(handle->specs[index].kind)) found.rows_by_rank = data->rows_by_rank;
  sized_struct_write(result, &found, sizeof found);
  return HALAY_OK;
}

void halay_handle_free(halay_handle *handle) {
  if (handle) handle_release(handle);
}

static halay_status run(const char *call, halay_context *context, const halay_op *ops,
                        size_t count) {
  halay_handle *handle = NULL;
  TRY(handle_check_may_wait(NULL, call));
  TRY(submit(call, context, ops, count, AWAITED, &handle));
  halay_status status = halay_wait(handle);
  handle_release(handle);
  return status;
}

halay_status halay_run(halay_context *context, const halay_op *ops, size_t count) {
  return run(__func__, context, ops, count);
}

halay_status halay_allreduce(halay_context *context, const char *name, void *values, int64_t length,
                             halay_dtype dtype, halay_reduction reduction) {
  halay_op op = {HALAY_OP_DEFAULTS, .kind = HALAY_ALLREDUCE, .name = name, .output = values,
                 .dtype = dtype,    .shape = &length,        .ndim = 1,    .reduction = reduction};
  return run(__func__, context, &op, 1);
}

halay_status halay_broadcast(halay_context *context, const char *name, void *values, int64_t length,
                             halay_dtype dtype, int root) {
  halay_op op = {HALAY_OP_DEFAULTS, .kind = HALAY_BROADCAST, .name = name, .output = values,
                 .dtype = dtype,    .shape = &length,        .ndim = 1,    .root = root};
  return run(__func__, context, &op, 1);
}

halay_status halay_barrier(halay_context *context, const char *name) {
  return run(__func__, context, &(halay_op){HALAY_OP_DEFAULTS, .kind = HALAY_BARRIER, .name = name},
             1);
}
