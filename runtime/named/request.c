#include "runtime/named/request.h"

#include "core/device/dtype.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/memory.h"
#include "runtime/model/shapes.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GROUP = 1 << 20 };

/* One operation while it is being checked. Its errors say only what is wrong, and request_read adds
 * which operation it is. */
typedef struct request {
  const halay_context *context;
  const process_set *set;
  halay_op op;
  op_spec *spec;
  op_data *data;
  size_t input_bytes;
} request;

#define REFUSE(...) FAIL(HALAY_ERROR_ARGUMENT, __VA_ARGS__)

static bool is_floating(halay_dtype type) { return type <= HALAY_F64; }

static halay_status read_shape(request *self) {
  const halay_op *op = &self->op;
  size_t length = 0;
  if (!dtype_is_valid(op->dtype)) return REFUSE("the dtype %d is unknown", (int)op->dtype);
  if (op->ndim == 0 && op->shape)
    return REFUSE("it has a shape, but its ndim is 0; for one number, leave the shape NULL");
  TRY(shape_read("its tensor", NULL, op->shape, op->ndim, self->spec->shape, &length));
  bool has_rows = op->kind != HALAY_ALLREDUCE && op->kind != HALAY_BROADCAST;
  if (has_rows && op->ndim == 0)
    return REFUSE("its tensor has no rows; give one number the shape [1]");
  self->spec->dtype = op->dtype;
  self->spec->ndim = (int16_t)op->ndim;
  self->input_bytes = length * dtype_bytes(op->dtype);
  self->data->input_rows = self->data->output_rows = op->ndim > 0 ? op->shape[0] : 1;
  if (has_ragged_rows(op->kind)) self->spec->shape[0] = 0;
  return HALAY_OK;
}

static halay_status read_arithmetic(const request *self) {
  const halay_op *op = &self->op;
  op_spec *spec = self->spec;
  if (op->prescale != 0) spec->prescale = op->prescale;
  if (op->postscale != 0) spec->postscale = op->postscale;
  spec->reduction = op->reduction;
  spec->compression = op->compression;
  bool is_scaled = spec->prescale != 1 || spec->postscale != 1;
  if ((unsigned)op->reduction > HALAY_PRODUCT)
    return REFUSE("the reduction %d is unknown", (int)op->reduction);
  if ((unsigned)op->compression > HALAY_COMPRESS_BF16)
    return REFUSE("the compression %d is unknown", (int)op->compression);
  if (!isfinite(spec->prescale) || !isfinite(spec->postscale))
    return REFUSE("a scale is not finite");
  if (op->kind != HALAY_ALLREDUCE && op->kind != HALAY_REDUCESCATTER &&
      (is_scaled || op->reduction != HALAY_SUM))
    return REFUSE("it reduces nothing, so it takes no reduction and no scale");
  if (op->dtype == HALAY_BOOL && (is_scaled || op->reduction == HALAY_AVERAGE))
    return REFUSE("bool has no average and no scale");
  if (op->compression && (op->kind != HALAY_ALLREDUCE || !is_floating(op->dtype)))
    return REFUSE("only an allreduce of floating-point numbers can be compressed");
  if (dtype_bytes(op->dtype) == 2) spec->compression = HALAY_COMPRESS_NONE;
  return HALAY_OK;
}

static halay_status read_root(const request *self) {
  for (int rank = 0; rank < self->set->size; rank++) {
    self->spec->root = rank;
    if (comm_global_rank(self->set->comm, rank) == self->op.root) return HALAY_OK;
  }
  return REFUSE("its root, rank %d, is not among the %d rank(s) of its process set", self->op.root,
                self->set->size);
}

static halay_status read_splits(const request *self) {
  const halay_op *op = &self->op;
  int64_t rows = self->data->input_rows;
  int64_t left = rows;
  int ranks = self->set->size;
  if (op->kind == HALAY_ALLTOALL && !op->splits && rows % ranks != 0)
    return REFUSE("its %" PRId64 " rows do not divide among %d ranks; give splits", rows, ranks);
  for (int rank = 0; rank < ranks; rank++) {
    int64_t split = self->data->splits[rank] = op->kind == HALAY_ALLGATHER ? rows
                                               : op->splits                ? op->splits[rank]
                                                                           : rows / ranks;
    if (split < 0) return REFUSE("split %d is negative: %" PRId64, rank, split);
    left = split > left ? -1 : left - split;
  }
  return op->kind == HALAY_ALLGATHER || left == 0
             ? HALAY_OK
             : REFUSE("its splits do not add up to its %" PRId64 " rows", rows);
}

static halay_status check_memory(const request *self, const void *memory, size_t bytes,
                                 const char *part) {
  const halay_op *op = &self->op;
  if (bytes == 0) return HALAY_OK;
  if (!memory) return REFUSE("its %s is NULL", part);
  if ((uintptr_t)memory % dtype_bytes(op->dtype) != 0)
    return REFUSE("its %s is not aligned for %s", part, dtype_name(op->dtype));
  if (!self->context->gpu || context_device_holds(self->context, memory) == op->on_gpu)
    return HALAY_OK;
  return REFUSE("its %s is%s in the memory of GPU %d, but on_gpu is %s", part,
                op->on_gpu ? " not" : "", self->context->gpu->device->index,
                op->on_gpu ? "true" : "false");
}

static halay_status read_memory(const request *self, bool needs_output) {
  const halay_op *op = &self->op;
  op_data *data = self->data;
  bool keeps_shape = op->kind == HALAY_ALLREDUCE || op->kind == HALAY_BROADCAST;
  if (op->on_gpu && !self->context->gpu)
    return REFUSE("on_gpu needs a context whose device is cuda, or halay_bind_gpu");
  self->spec->on_gpu = op->on_gpu;
  data->input = keeps_shape && !op->input ? op->output : op->input;
  data->output = op->output;
  data->output_bytes = keeps_shape ? self->input_bytes : op->output ? op->output_bytes : 0;
  data->allocate_output = op->allocate_output;
  data->user = op->user;
  if (!keeps_shape && !op->output && !op->allocate_output && needs_output)
    return REFUSE("its output is NULL, and there is no handle to return one in");
  if (op->on_gpu && !keeps_shape && !op->output && stream_is_per_thread(data->handle->stream))
    return REFUSE(
        "it needs an output, since Halay's thread cannot allocate on cudaStreamPerThread");
  TRY(check_memory(self, data->output, data->output_bytes, "output"));
  if (keeps_shape && data->input == data->output) return HALAY_OK;
  TRY(check_memory(self, data->input, self->input_bytes, "input"));
  bool overlaps = (uintptr_t)data->input < (uintptr_t)data->output + data->output_bytes &&
                  (uintptr_t)data->output < (uintptr_t)data->input + self->input_bytes;
  return overlaps ? REFUSE("its input and output overlap") : HALAY_OK;
}

static halay_status read_one(request *self, bool needs_output) {
  const halay_op *op = &self->op;
  if ((unsigned)op->kind > HALAY_BARRIER) return REFUSE("the kind %d is unknown", (int)op->kind);
  if (op->process_set && op->process_set != self->set)
    return REFUSE("its process set is not the group's");
  if (op->on_gpu && op->stream && op->stream != self->data->handle->stream)
    return REFUSE("its stream is not the group's, which is that of the first operation");
  self->spec->kind = op->kind;
  self->spec->prescale = self->spec->postscale = 1;
  if (op->kind == HALAY_BARRIER) return HALAY_OK;
  TRY(read_shape(self));
  TRY(read_arithmetic(self));
  if (op->kind == HALAY_BROADCAST) TRY(read_root(self));
  if (has_ragged_rows(op->kind)) TRY(read_splits(self));
  return read_memory(self, needs_output);
}

static halay_status name_operation_in_error(const char *call, const halay_handle *handle,
                                            size_t index, halay_status status) {
  char within[64] = "";
  if (handle->count > 1) snprintf(within, sizeof within, ", operation %zu of the group", index);
  return FAIL(status, "%s: '%s'%s: %s", call, handle->name, within, halay_last_error());
}

static halay_status check_group(const char *call, const halay_context *context,
                                const halay_op *first, size_t count) {
  if (count == 0 || count > MAX_GROUP)
    return REFUSE("%s: the count is %zu, but must be 1 to %d", call, count, MAX_GROUP);
  if (!first->name || !first->name[0]) return REFUSE("%s: an operation needs a name", call);
  if (strlen(first->name) > HALAY_MAX_NAME_BYTES)
    return REFUSE("%s: the name '%.60s...' is longer than %d bytes", call, first->name,
                  HALAY_MAX_NAME_BYTES);
  const process_set *set = first->process_set;
  if (set && set->context != context)
    return REFUSE("%s: the process set of '%s' is another context's", call, first->name);
  if (set && set->rank < 0)
    return REFUSE("%s: rank %d is not in the process set of '%s'", call, context->topology->rank,
                  first->name);
  return HALAY_OK;
}

typedef struct op_tensor {
  uintptr_t start, end;
  size_t op;
  bool is_output;
} op_tensor;

static int by_start(const void *a, const void *b) {
  const op_tensor *left = a;
  const op_tensor *right = b;
  return (left->start > right->start) - (left->start < right->start);
}

/* Broadcasts are left out, because overlapping views of one tensor receive the same values. */
static size_t list_tensors(const halay_handle *group, op_tensor *tensors) {
  size_t count = 0;
  for (size_t i = 0; i < group->count; i++) {
    const op_spec *spec = &group->specs[i];
    const op_data *data = &group->data[i];
    if (spec->kind == HALAY_BROADCAST || spec->kind == HALAY_BARRIER) continue;
    uintptr_t input = (uintptr_t)data->input;
    uintptr_t output = (uintptr_t)data->output;
    size_t input_bytes =
        (size_t)data->input_rows * spec_row_length(spec) * dtype_bytes((halay_dtype)spec->dtype);
    if (data->output_bytes > 0)
      tensors[count++] = (op_tensor){output, output + data->output_bytes, i, true};
    if (input_bytes > 0 && input != output)
      tensors[count++] = (op_tensor){input, input + input_bytes, i, false};
  }
  return count;
}

/* Fails if one operation's output overlaps another's input or output, because the result would
 * depend on which operations are fused. */
static halay_status check_aliasing(const char *call, const halay_handle *group) {
  if (group->count == 1) return HALAY_OK;
  op_tensor *tensors = malloc(2 * group->count * sizeof *tensors);
  if (!tensors) return OUT_OF_MEMORY("an operation");
  size_t count = list_tensors(group, tensors);
  qsort(tensors, count, sizeof *tensors, by_start);
  halay_status status = HALAY_OK;
  op_tensor furthest = {0}; /* the one that ends last so far */
  for (const op_tensor *next = tensors; next < tensors + count && status == HALAY_OK; next++) {
    if (next->start < furthest.end && (next->is_output || furthest.is_output))
      status = REFUSE(
          "%s: '%s': operations %zu and %zu of the group overlap, and one writes there; "
          "give a shared tensor only once",
          call, group->name, min_size(furthest.op, next->op), max_size(furthest.op, next->op));
    if (next->end > furthest.end) furthest = *next;
  }
  free(tensors);
  return status;
}

static halay_status mark_inputs(halay_handle *handle, const gpu_device *device) {
  handle->device = device;
  TRY(device->create_event(device, &handle->event));
  return device->record(device, handle->event, handle->stream);
}

static const halay_op *nth_op(const halay_op *ops, size_t index) {
  return (const halay_op *)((const char *)ops + index * ops->size);
}

halay_status request_read(const char *call, halay_context *context, const halay_op *ops,
                          size_t count, bool needs_outputs, halay_handle **result) {
  request self = {.context = context};
  TRY(sized_struct_read("halay_op", ops, &self.op, sizeof self.op));
  TRY(check_group(call, context, &self.op, count));
  process_set *set = self.op.process_set ? self.op.process_set : context->engine->global_set;
  self.set = set;
  bool may_be_ragged = count > 1 || has_ragged_rows(self.op.kind);
  halay_handle *made = NULL;
  TRY(handle_create(self.op.name, count, may_be_ragged ? (size_t)set->size : 0, &made));
  made->engine = context->engine;
  made->process_set = set;
  made->on_done = self.op.on_done;
  made->user = self.op.user;
  made->stream = self.op.stream;
  made->is_speculative = self.op.is_speculative != 0;

  halay_status status = HALAY_OK;
  bool uses_gpu = false;
  for (size_t i = 0; i < count && status == HALAY_OK; i++) {
    self.spec = &made->specs[i];
    self.data = &made->data[i];
    self.data->handle = made;
    if (i > 0) status = sized_struct_read("halay_op", nth_op(ops, i), &self.op, sizeof self.op);
    if (status == HALAY_OK) status = read_one(&self, needs_outputs);
    if (status != HALAY_OK) status = name_operation_in_error(call, made, i, status);
    uses_gpu |= self.spec->on_gpu;
  }
  if (status == HALAY_OK) status = check_aliasing(call, made);
  if (status == HALAY_OK && uses_gpu) status = mark_inputs(made, context->gpu->device);
  if (status == HALAY_OK)
    *result = made;
  else
    handle_release(made);
  return status;
}
