#include "runtime/sharding/state.h"

#include "core/containers/hash.h"
#include "core/names.h"
#include "core/util.h"
#include "kernels/cpu/elements.h"
#include "runtime/memory.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/launch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const char *const slot_names[STATE_SLOTS] = {"m", "v", "master"};

/* The part of a tensor that lies in blocks `first` to `end`, in the tensor's own elements. */
typedef struct stretch {
  size_t start, end;
  size_t first_block;
} stretch;

static stretch stretch_of(const halay_param *param, size_t first, size_t end) {
  const kernel_tensor *tensor = &param->optimizer->work.plan.tensors[param->tensor];
  size_t low = tensor->first_block;
  size_t high = low + tensor->block_count;
  first = min_size(max_size(first, low), high);
  end = min_size(max_size(end, low), high);
  return (stretch){min_size((first - low) * BLOCK_LENGTH, param->length),
                   min_size((end - low) * BLOCK_LENGTH, param->length), first};
}

bool state_next_piece(const halay_param *param, bool only_owned, state_piece *piece) {
  const workspace *work = &param->optimizer->work;
  const kernel_tensor *tensor = &work->plan.tensors[param->tensor];
  bool takes_all = param->optimizer->replicated && !only_owned;
  int rank = param->optimizer->context->topology->rank;
  for (size_t i = max_size(piece->next_bucket, bucket_of(work, tensor->first_block));
       i < work->plan.bucket_count; i++) {
    const size_t *cuts = work->plan.buckets[i].block_cuts;
    if (cuts[0] >= tensor->first_block + tensor->block_count) break;
    stretch held =
        stretch_of(param, cuts[takes_all ? 0 : rank], cuts[takes_all ? work->ranks : rank + 1]);
    if (held.start == held.end) continue;
    *piece = (state_piece){held.start, held.end, work->plan.blocks[held.first_block].state, i + 1};
    return true;
  }
  return false;
}

/* Copies this rank's part of a slot from `in`, or else to `out`. */
static halay_status copy_held(const halay_param *param, size_t slot, const float *in, float *out) {
  const halay_optimizer *optimizer = param->optimizer;
  float *state = section_at(optimizer, param->section)->state[slot];
  for (state_piece held = {0}; state_next_piece(param, false, &held);) {
    size_t bytes = (held.end - held.start) * sizeof(float);
    TRY(in ? memory_write(optimizer, state + held.stored, in + held.start, bytes)
           : memory_read(optimizer, out + held.start, state + held.stored, bytes));
  }
  return HALAY_OK;
}

halay_status state_follow_weights(halay_optimizer *optimizer) {
  bool has_masters = false;
  for (size_t i = 0; i < optimizer->sections.count; i++)
    has_masters |= section_at(optimizer, i)->dtype != HALAY_F32;
  if (!has_masters) return HALAY_OK;
  TRY(schedule_await_all(optimizer));
  return launch_on_held(optimizer, KERNEL_FOLLOW_WEIGHTS, optimizer->stream);
}

halay_status state_install(const halay_param *param, size_t slot, const float *values) {
  return copy_held(param, slot, values, NULL);
}

void state_describe_written(const halay_param *param, mismatch_details *out) {
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
    if (!has_slot(param, slot)) continue;
    const float *written = param->written_state[slot];
    if (written)
      details_add(out, "written state '%s' of '%s' (hash %016" PRIx64 ")", slot_names[slot],
                  param->name, hash_bytes(written, param->length * sizeof(float), 0));
    else
      details_add(out, "unwritten state '%s' of '%s'", slot_names[slot], param->name);
  }
}

void state_drop_written(halay_param *param) {
  for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
    free(param->written_state[slot]);
    param->written_state[slot] = NULL;
  }
}

halay_status state_accept_written(halay_param *param) {
  for (size_t slot = 0; slot < STATE_SLOTS; slot++)
    if (param->written_state[slot]) TRY(state_install(param, slot, param->written_state[slot]));
  state_drop_written(param);
  return HALAY_OK;
}

static halay_status check_access(const char *call, const halay_param *param, const char *slot_name,
                                 const float *values, int64_t length, size_t *slot) {
  TRY(param_check_trained(param, call));
  TRY(optimizer_check_ready(param->optimizer, call));
  const char *names[STATE_SLOTS];
  for (size_t i = 0; i < STATE_SLOTS; i++) names[i] = has_slot(param, i) ? slot_names[i] : NULL;
  TRY(names_find("state slot", slot_name, names, STATE_SLOTS, slot));
  if (length != (int64_t)param->length)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the length is %" PRId64 ", but '%s' has %zu elements",
                call, length, param->name, param->length);
  if (length > 0) REQUIRE_IN(call, values);
  return HALAY_OK;
}

static halay_status write_rounded(const halay_param *param, const float *master, void *room) {
  formula rounding = plain_copy(HALAY_F32);
  rounding.to = param->dtype;
  cpu_convert(&rounding, &(segment){master, room, param->length}, 1);
  TRY(schedule_await_all(param->optimizer));
  return memory_write(param->optimizer, param->data, room, param_bytes(param));
}

halay_status halay_param_write_state(halay_param *param, const char *slot, const float *values,
                                     int64_t length) {
  size_t index = 0;
  TRY(check_access(__func__, param, slot, values, length, &index));
  if (length == 0) return HALAY_OK;
  size_t bytes = param->length * sizeof(float);
  if (!param->written_state[index]) param->written_state[index] = malloc(bytes);
  if (!param->written_state[index]) return OUT_OF_MEMORY("written optimizer state");
  halay_status status =
      index == SLOT_MASTER ? write_rounded(param, values, param->written_state[index]) : HALAY_OK;
  memcpy(param->written_state[index], values, bytes);
  param->optimizer->needs_replica_check = true;
  return status;
}

typedef struct reading {
  const halay_param *param;
  size_t slot;
} reading;

static void describe_reading(const void *argument, mismatch_details *out) {
  const reading *read = argument;
  details_add(out, "a request for state '%s' of '%s'", slot_names[read->slot], read->param->name);
  state_describe_written(read->param, out);
}

/* `cuts` has room for one entry more than there are ranks. */
static halay_status gather_shards(const halay_param *param, float *values, size_t *cuts) {
  const halay_context *context = param->optimizer->context;
  const plan *planned = &param->optimizer->work.plan;
  int ranks = context->topology->size;
  for (size_t i = 0; i < planned->bucket_count; i++) {
    const size_t *blocks = planned->buckets[i].block_cuts;
    stretch whole = stretch_of(param, blocks[0], blocks[ranks]);
    if (whole.start == whole.end) continue;
    for (int rank = 0; rank <= ranks; rank++)
      cuts[rank] = stretch_of(param, blocks[0], blocks[rank]).end * sizeof(float);
    TRY(comm_allgather_ragged(context->comm, values, cuts));
  }
  return HALAY_OK;
}

static halay_status read_state(const char *call, halay_param *param, const char *slot,
                               float *values, int64_t length) {
  halay_optimizer *optimizer = param->optimizer;
  reading read = {.param = param};
  size_t *cuts = calloc((size_t)optimizer->context->topology->size + 1, sizeof *cuts);
  halay_status status = cuts ? check_access(call, param, slot, values, length, &read.slot)
                             : OUT_OF_MEMORY("reading optimizer state");
  status = optimizer_check_call(optimizer, (call_check){.call = call,
                                                        .status = status,
                                                        .describe = describe_reading,
                                                        .argument = &read});
  if (status == HALAY_OK) status = non_finite_check(optimizer);
  if (status == HALAY_OK) status = state_accept_written(param);
  if (status == HALAY_OK && read.slot == SLOT_MASTER && optimizer->needs_replica_check)
    status = state_follow_weights(optimizer);
  if (status == HALAY_OK) status = copy_held(param, read.slot, NULL, values);
  if (status == HALAY_OK && !optimizer->replicated) status = gather_shards(param, values, cuts);
  free(cuts);
  return status;
}

halay_status halay_param_read_state(halay_param *param, const char *slot, float *values,
                                    int64_t length) {
  REQUIRE(param);
  RETURN_AS_EXCLUSIVE_CALL(param->optimizer->context,
                           read_state(__func__, param, slot, values, length));
}

int64_t halay_param_update_count(const halay_param *param) {
  if (param_check_trained(param, __func__) != HALAY_OK) return -1;
  return clip_result_await(param->optimizer) == HALAY_OK ? param->update_count : -1;
}

halay_status halay_param_set_update_count(halay_param *param, int64_t count) {
  TRY(param_check_trained(param, __func__));
  if (count < 0 || count > INT64_MAX / 2)
    return FAIL(HALAY_ERROR_ARGUMENT, "the update count of '%s' cannot be %" PRId64, param->name,
                count);
  TRY(clip_result_await(param->optimizer));
  param->update_count = count;
  param->optimizer->needs_replica_check = true;
  return HALAY_OK;
}
