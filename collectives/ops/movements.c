/* Broadcast, and the operations whose output has another shape than their input. */
#include "collectives/comm/call_check.h"
#include "collectives/ops/ops.h"
#include "core/device/dtype.h"
#include "core/util.h"

#include <limits.h>

static size_t row_bytes(const op_spec *spec) {
  return spec_row_length(spec) * dtype_bytes((halay_dtype)spec->dtype);
}

static halay_status broadcast(fabric *medium, const op_spec *spec, const op_data *data) {
  size_t bytes = spec_length(spec) * dtype_bytes((halay_dtype)spec->dtype);
  if (medium->rank == spec->root) TRY(fabric_copy(medium, data->output, data->input, bytes));
  return fabric_broadcast(medium, data->output, bytes, spec->root);
}

static halay_status ask_for_output(const fabric *medium, op_data *data) {
  if (data->output_bytes == 0) return HALAY_OK;
  data->output = handle_allocate_output(data);
  if (!data->output)
    return FAIL(HALAY_ERROR_RESOURCE, "%s: out of memory: allocate_output has no %zu bytes",
                this_thread()->call, data->output_bytes);
  if (!medium->gpu) return HALAY_OK;
  /* A caching allocator may hand out memory that the caller's stream is still using. */
  const halay_handle *handle = data->handle;
  TRY(handle->card->record(handle->card, handle->event, handle->stream));
  return handle->card->wait(handle->card, medium->stream, handle->event);
}

static halay_status provide_output(const fabric *medium, const op_spec *spec, op_data *data) {
  const char *call = this_thread()->call;
  size_t bytes = (size_t)data->output_rows * row_bytes(spec);
  if (data->output && bytes <= data->output_bytes) return HALAY_OK;
  if (data->output)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the result has %zu bytes, but output_bytes is %zu", call,
                bytes, data->output_bytes);
  data->output_bytes = bytes;
  if (data->allocate_output) return ask_for_output(medium, data);
  const gpu_device *card = medium->gpu ? medium->gpu->device : NULL;
  TRY(card ? card->allocate_async(card, bytes, call, medium->stream, &data->output)
           : host_device.allocate(&host_device, bytes, call, &data->output));
  data->owns_output = true;
  return HALAY_OK;
}

/* Tells each rank how many rows it gets from this one. */
static halay_status share_row_counts(fabric *medium, const op_spec *spec, op_data *data) {
  for (int rank = 0; rank < medium->ranks; rank++)
    medium->parcels[rank] =
        (parcel){&data->splits[rank], sizeof(int64_t), &data->rows_by_rank[rank], sizeof(int64_t)};
  data->rows_by_rank[medium->rank] = data->splits[medium->rank];
  TRY(spec->kind == HALAY_ALLGATHER
          ? set_allgather(medium->set, data->rows_by_rank, sizeof(int64_t))
          : set_exchange(medium->set, medium->parcels));
  data->output_rows = 0;
  for (int rank = 0; rank < medium->ranks; rank++) data->output_rows += data->rows_by_rank[rank];
  return HALAY_OK;
}

static bool has_equal_rows(const fabric *medium, const op_data *data) {
  for (int rank = 0; rank < medium->ranks; rank++)
    if (data->rows_by_rank[rank] != data->input_rows) return false;
  return true;
}

/* An allgather is an alltoall in which every split is the whole input. */
static halay_status exchange_rows(fabric *medium, const op_spec *spec, op_data *data) {
  TRY(share_row_counts(medium, spec, data));
  TRY(agree_on_outcome(medium->set, provide_output(medium, spec, data)));
  const char *from = data->input;
  char *to = data->output;
  for (int rank = 0; rank < medium->ranks; rank++) {
    parcel *one = &medium->parcels[rank];
    *one = (parcel){from, (size_t)data->splits[rank] * row_bytes(spec), to,
                    (size_t)data->rows_by_rank[rank] * row_bytes(spec)};
    if (spec->kind == HALAY_ALLTOALL && one->from_bytes > 0) from += one->from_bytes;
    to += one->to_bytes;
  }
  size_t total = (size_t)(to - (char *)data->output);
  if (spec->kind == HALAY_ALLTOALL ||
      (medium->link ? !has_equal_rows(medium, data) : total > INT_MAX))
    return fabric_exchange(medium);
  const parcel *own = &medium->parcels[medium->rank];
  TRY(fabric_copy(medium, own->to, own->from, own->to_bytes));
  if (medium->link) return medium->link->allgather(medium->link, &(span){data->output, total}, 1);
  medium->cuts[0] = 0;
  for (int rank = 0; rank < medium->ranks; rank++)
    medium->cuts[rank + 1] = medium->cuts[rank] + medium->parcels[rank].to_bytes;
  return set_allgather_ragged(medium->set, data->output, medium->cuts);
}

static size_t first_row(const op_spec *spec, int rank, int ranks) {
  size_t rows = (size_t)spec->shape[0];
  return rows / (size_t)ranks * (size_t)rank + min_size((size_t)rank, rows % (size_t)ranks);
}

static halay_status reduce_scatter(fabric *medium, const op_spec *spec, op_data *data) {
  int ranks = medium->ranks;
  data->output_rows =
      (int64_t)(first_row(spec, medium->rank + 1, ranks) - first_row(spec, medium->rank, ranks));
  TRY(agree_on_outcome(medium->set, provide_output(medium, spec, data)));
  formula how = reduction_formula(spec, ranks);
  size_t room = medium->scratch_bytes / (size_t)ranks / DEVICE_ALIGNMENT * DEVICE_ALIGNMENT;
  size_t own_bytes = (size_t)data->output_rows * row_bytes(spec);
  for (size_t at = 0; at < first_row(spec, 1, ranks) * row_bytes(spec); at += room) {
    size_t incoming = at < own_bytes ? min_size(room, own_bytes - at) : 0;
    for (int rank = 0; rank < ranks; rank++) {
      size_t start = first_row(spec, rank, ranks) * row_bytes(spec);
      parcel theirs = {.from = (const char *)data->input + start,
                       .from_bytes = first_row(spec, rank + 1, ranks) * row_bytes(spec) - start};
      medium->parcels[rank] = parcel_piece(theirs, at, room);
      medium->parcels[rank].to = medium->inbox + (size_t)rank * room;
      medium->parcels[rank].to_bytes = incoming;
    }
    TRY(fabric_exchange(medium));
    if (incoming > 0)
      TRY(fabric_reduce(medium, &how,
                        (stack){medium->inbox, room, incoming / dtype_bytes(how.from), ranks},
                        (char *)data->output + at));
  }
  return HALAY_OK;
}

halay_status run_movement(fabric *medium, const op_spec *spec, op_data *data) {
  if (spec->kind == HALAY_BROADCAST) return broadcast(medium, spec, data);
  if (spec->kind == HALAY_REDUCESCATTER) return reduce_scatter(medium, spec, data);
  return exchange_rows(medium, spec, data);
}
