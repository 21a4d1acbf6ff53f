#include "collectives/engine/handle.h"

#include "core/containers/hash.h"
#include "core/device/dtype.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void handle_set_name(halay_handle *self, const char *name) {
  self->name = name;
  self->name_length = (unsigned)strlen(name);
  self->name_hash = (unsigned)hash_bytes(name, self->name_length, 0);
}

/* One allocation holds the handle, its operations and its name. */
halay_status handle_create(const char *name, size_t count, size_t ranks, halay_handle **result) {
  size_t name_bytes = strlen(name) + 1;
  size_t each = sizeof(op_spec) + sizeof(op_data) + 2 * ranks * sizeof(int64_t);
  halay_handle *made = calloc(1, sizeof *made + count * each + name_bytes);
  if (!made) return OUT_OF_MEMORY("an operation");
  made->count = count;
  made->specs = (op_spec *)(made + 1);
  made->data = (op_data *)(made->specs + count);
  int64_t *rows = (int64_t *)(made->data + count);
  for (size_t i = 0; i < count && ranks > 0; i++, rows += 2 * ranks) {
    made->data[i].splits = rows;
    made->data[i].rows_by_rank = rows + ranks;
  }
  handle_set_name(made, memcpy(rows, name, name_bytes));
  atomic_init(&made->owners, 1);
  *result = made;
  return HALAY_OK;
}

void handle_release(halay_handle *self) {
  if (--self->owners > 0) return;
  for (size_t i = 0; i < self->count && !self->may_be_in_use; i++) {
    if (!self->data[i].owns_output) continue;
    if (!self->specs[i].on_gpu)
      host_allocator.release(&host_allocator, self->data[i].output, self->data[i].output_bytes);
    else if (self->device->wait(self->device, self->stream, self->event) == HALAY_OK)
      self->device->release_async(self->device, self->data[i].output, self->stream);
  }
  if (self->event) self->device->destroy_event(self->device, self->event);
  free(self->error);
  free(self);
}

void handle_note_failure(halay_handle *self, halay_status status) {
  if (status == HALAY_OK || self->status != HALAY_OK) return;
  self->status = status;
  self->error = strdup(halay_last_error());
}

halay_status handle_outcome(const halay_handle *handle) {
  if (handle->status == HALAY_OK) return HALAY_OK;
  return FAIL(handle->status, "%s", handle->error ? handle->error : "an operation failed");
}

/* The stack of the program's callbacks that this thread is inside. */
typedef struct frame {
  const halay_handle *handle;
  bool is_done;
  const struct frame *outer;
} frame;
static _Thread_local const frame *innermost;

void handle_call_on_done(halay_handle *self, halay_status status) {
  frame own = {self, true, innermost};
  innermost = &own;
  self->on_done(self->user, self, status);
  innermost = own.outer;
}

void *handle_allocate_output(const op_data *data) {
  frame own = {data->handle, false, innermost};
  innermost = &own;
  void *output = data->allocate_output(data->output_bytes, data->user);
  innermost = own.outer;
  return output;
}

bool handle_is_in_on_done(const halay_handle *self) {
  for (const frame *one = innermost; one; one = one->outer)
    if (one->handle == self) return one->is_done;
  return false;
}

halay_status handle_check_may_wait(const halay_handle *self, const char *call) {
  if (!innermost || handle_is_in_on_done(self)) return HALAY_OK;
  if (!innermost->is_done)
    return FAIL(HALAY_ERROR_ORDER, "%s: the allocate_output of '%s' may not wait", call,
                innermost->handle->name);
  return FAIL(HALAY_ERROR_ORDER,
              "%s: the callback of '%s' may wait only for its own operation; submit the next one "
              "with a callback instead",
              call, innermost->handle->name);
}

size_t spec_row_length(const op_spec *spec) {
  size_t length = 1;
  for (int axis = 1; axis < spec->ndim; axis++) length *= (size_t)spec->shape[axis];
  return length;
}

size_t spec_length(const op_spec *spec) {
  return spec_row_length(spec) * (spec->ndim > 0 ? (size_t)spec->shape[0] : 1);
}

const char *op_kind_name(int kind) {
  static const char *const names[] = {"allreduce",     "allgather", "broadcast", "alltoall",
                                      "reducescatter", "barrier",   "call",      "task"};
  return names[kind];
}

void describe_operation(int kind, const char *name, char *text, size_t bytes) {
  if (kind >= OP_EXCLUSIVE_CALL)
    snprintf(text, bytes, "%s", name);
  else
    snprintf(text, bytes, "%s '%s'", op_kind_name(kind), name);
}

#define APPEND(...) snprintf(text + strlen(text), bytes - strlen(text), __VA_ARGS__)

void describe_spec(const op_spec *spec, const communicator *comm, char *text, size_t bytes) {
  static const char *const reductions[] = {"sum", "average", "min", "max", "product"};
  const char *kind = op_kind_name(spec->kind);
  snprintf(text, bytes, "%s %s", kind[0] == 'a' ? "an" : "a", kind);
  if (spec->kind >= HALAY_BARRIER) return;
  if (spec->kind == HALAY_ALLREDUCE || spec->kind == HALAY_REDUCESCATTER)
    APPEND(" (%s)", reductions[spec->reduction]);
  if (spec->kind == HALAY_BROADCAST) APPEND(" from rank %d", comm_global_rank(comm, spec->root));
  APPEND(" of %s [", dtype_name((halay_dtype)spec->dtype));
  for (int axis = 0; axis < spec->ndim; axis++)
    if (axis == 0 && has_ragged_rows(spec->kind))
      APPEND("any");
    else
      APPEND("%s%" PRId64, axis > 0 ? ", " : "", spec->shape[axis]);
  APPEND("]%s", spec->on_gpu ? " on the GPU" : "");
  if (spec->prescale != 1) APPEND(", prescale %.17g", spec->prescale);
  if (spec->postscale != 1) APPEND(", postscale %.17g", spec->postscale);
  if (spec->compression)
    APPEND(", sent as %s", spec->compression == HALAY_COMPRESS_F16 ? "float16" : "bfloat16");
}
