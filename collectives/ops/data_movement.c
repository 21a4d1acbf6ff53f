#include "collectives/ops/data_movement.h"

#include "collectives/comm/call_check.h"
#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/reduce.h"

#include <limits.h>

static size_t row_bytes(const op_spec *spec) {
  return spec_row_length(spec) * dtype_bytes((halay_dtype)spec->dtype);
}

static halay_status copy_bytes(op_resources *ops, void *to, const void *from, size_t bytes) {
  reduce_spec copy = plain_copy(HALAY_U8);
  return op_convert(ops, &copy, &(segment){from, to, bytes}, 1);
}

/* Delivers ops->sendrecvs, also this rank's own. */
static halay_status exchange(op_resources *ops) {
  const sendrecv *own = &ops->sendrecvs[ops->rank];
  TRY(copy_bytes(ops, own->to, own->from, own->to_bytes));
  gpu_transport *transport = ops->gpu_transport;
  return transport ? transport->exchange(transport, ops->sendrecvs)
                   : comm_exchange(ops->comm, ops->sendrecvs);
}

static halay_status broadcast(op_resources *ops, const op_spec *spec, const op_data *data) {
  size_t bytes = spec_length(spec) * dtype_bytes((halay_dtype)spec->dtype);
  if (ops->rank == spec->root) TRY(copy_bytes(ops, data->output, data->input, bytes));
  gpu_transport *transport = ops->gpu_transport;
  return transport ? transport->broadcast(transport, &(span){data->output, bytes}, 1, spec->root)
                   : comm_broadcast(ops->comm, data->output, bytes, spec->root);
}

static halay_status ask_for_output(const op_resources *ops, op_data *data) {
  if (data->output_bytes == 0) return HALAY_OK;
  data->output = handle_allocate_output(data);
  if (!data->output)
    return FAIL(HALAY_ERROR_RESOURCE, "%s: out of memory: allocate_output has no %zu bytes",
                this_thread()->call, data->output_bytes);
  if (!ops->gpu) return HALAY_OK;
  /* A caching allocator may hand out memory that the caller's stream is still using. */
  const halay_handle *handle = data->handle;
  TRY(handle->device->record(handle->device, handle->event, handle->stream));
  return handle->device->wait(handle->device, ops->stream, handle->event);
}

static halay_status provide_output(const op_resources *ops, const op_spec *spec, op_data *data) {
  const char *call = this_thread()->call;
  size_t bytes = (size_t)data->output_rows * row_bytes(spec);
  if (data->output && bytes <= data->output_bytes) return HALAY_OK;
  if (data->output)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the result has %zu bytes, but output_bytes is %zu", call,
                bytes, data->output_bytes);
  data->output_bytes = bytes;
  if (data->allocate_output) return ask_for_output(ops, data);
  const gpu_device *device = ops->gpu ? ops->gpu->device : NULL;
  TRY(device ? device->allocate_async(device, bytes, call, ops->stream, &data->output)
             : host_allocator.allocate(&host_allocator, bytes, call, &data->output));
  data->owns_output = true;
  return HALAY_OK;
}

/* Tells each rank how many rows it gets from this one. */
static halay_status share_row_counts(op_resources *ops, const op_spec *spec, op_data *data) {
  for (int rank = 0; rank < ops->ranks; rank++)
    ops->sendrecvs[rank] = (sendrecv){&data->splits[rank], sizeof(int64_t),
                                      &data->rows_by_rank[rank], sizeof(int64_t)};
  data->rows_by_rank[ops->rank] = data->splits[ops->rank];
  TRY(spec->kind == HALAY_ALLGATHER ? comm_allgather(ops->comm, data->rows_by_rank, sizeof(int64_t))
                                    : comm_exchange(ops->comm, ops->sendrecvs));
  data->output_rows = 0;
  for (int rank = 0; rank < ops->ranks; rank++) data->output_rows += data->rows_by_rank[rank];
  return HALAY_OK;
}

static bool has_equal_rows(const op_resources *ops, const op_data *data) {
  for (int rank = 0; rank < ops->ranks; rank++)
    if (data->rows_by_rank[rank] != data->input_rows) return false;
  return true;
}

/* An allgather is an alltoall in which every split is the whole input. */
static halay_status exchange_rows(op_resources *ops, const op_spec *spec, op_data *data) {
  TRY(share_row_counts(ops, spec, data));
  TRY(share_status(ops->comm, provide_output(ops, spec, data)));
  const char *from = data->input;
  char *to = data->output;
  for (int rank = 0; rank < ops->ranks; rank++) {
    sendrecv *one = &ops->sendrecvs[rank];
    *one = (sendrecv){from, (size_t)data->splits[rank] * row_bytes(spec), to,
                      (size_t)data->rows_by_rank[rank] * row_bytes(spec)};
    if (spec->kind == HALAY_ALLTOALL && one->from_bytes > 0) from += one->from_bytes;
    to += one->to_bytes;
  }
  size_t total = (size_t)(to - (char *)data->output);
  gpu_transport *transport = ops->gpu_transport;
  if (spec->kind == HALAY_ALLTOALL || (transport ? !has_equal_rows(ops, data) : total > INT_MAX))
    return exchange(ops);
  const sendrecv *own = &ops->sendrecvs[ops->rank];
  TRY(copy_bytes(ops, own->to, own->from, own->to_bytes));
  if (transport) return transport->allgather(transport, &(span){data->output, total}, 1);
  ops->cuts[0] = 0;
  for (int rank = 0; rank < ops->ranks; rank++)
    ops->cuts[rank + 1] = ops->cuts[rank] + ops->sendrecvs[rank].to_bytes;
  return comm_allgather_ragged(ops->comm, data->output, ops->cuts);
}

static size_t first_row(const op_spec *spec, int rank, int ranks) {
  size_t rows = (size_t)spec->shape[0];
  return rows / (size_t)ranks * (size_t)rank + min_size((size_t)rank, rows % (size_t)ranks);
}

static halay_status reduce_copies(op_resources *ops, const reduce_spec *how, strided_sources copies,
                                  void *to) {
  if (ops->gpu) return ops->gpu->kernels->reduce(ops->gpu->kernels, how, copies, to, ops->stream);
  const void **sources = ops->pointers.sources;
  for (int i = 0; i < copies.count; i++) sources[i] = copies.first + (size_t)i * copies.stride;
  cpu_reduce(how, &(reduce_args){sources, &to, copies.count, 1, copies.length});
  return HALAY_OK;
}

static halay_status reduce_scatter(op_resources *ops, const op_spec *spec, op_data *data) {
  int ranks = ops->ranks;
  data->output_rows =
      (int64_t)(first_row(spec, ops->rank + 1, ranks) - first_row(spec, ops->rank, ranks));
  TRY(share_status(ops->comm, provide_output(ops, spec, data)));
  reduce_spec how = reduce_spec_of(spec, ranks);
  size_t room = ops->scratch_bytes / (size_t)ranks / DEVICE_ALIGNMENT * DEVICE_ALIGNMENT;
  size_t own_bytes = (size_t)data->output_rows * row_bytes(spec);
  for (size_t at = 0; at < first_row(spec, 1, ranks) * row_bytes(spec); at += room) {
    size_t incoming = at < own_bytes ? min_size(room, own_bytes - at) : 0;
    for (int rank = 0; rank < ranks; rank++) {
      size_t start = first_row(spec, rank, ranks) * row_bytes(spec);
      sendrecv theirs = {.from = (const char *)data->input + start,
                         .from_bytes = first_row(spec, rank + 1, ranks) * row_bytes(spec) - start};
      ops->sendrecvs[rank] = sendrecv_piece(theirs, at, room);
      ops->sendrecvs[rank].to = ops->inbox + (size_t)rank * room;
      ops->sendrecvs[rank].to_bytes = incoming;
    }
    TRY(exchange(ops));
    strided_sources copies = {ops->inbox, room, incoming / dtype_bytes(how.from), ranks};
    if (incoming > 0) TRY(reduce_copies(ops, &how, copies, (char *)data->output + at));
  }
  return HALAY_OK;
}

halay_status run_movement(op_resources *ops, const op_spec *spec, op_data *data) {
  if (spec->kind == HALAY_BROADCAST) return broadcast(ops, spec, data);
  if (spec->kind == HALAY_REDUCESCATTER) return reduce_scatter(ops, spec, data);
  return exchange_rows(ops, spec, data);
}
