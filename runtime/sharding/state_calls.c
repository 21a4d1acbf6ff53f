/* The public calls that read and write a tensor's optimizer state and update count. */
#include "core/names.h"
#include "kernels/cpu/reduce.h"
#include "runtime/memory.h"
#include "runtime/model/params.h"
#include "runtime/sharding/state.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/clip_result.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static halay_status check_access(const char *call, const halay_param *param, const char *name,
                                 const float *values, int64_t length, size_t *slot) {
  TRY(param_check_trained(param, call));
  TRY(optimizer_check_ready(param->optimizer, call));
  const char *names[STATE_SLOTS];
  for (size_t i = 0; i < STATE_SLOTS; i++) names[i] = slot_name(param, i);
  TRY(names_find("state slot", name, names, STATE_SLOTS, slot));
  if (length != (int64_t)param->length)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the length is %" PRId64 ", but '%s' has %zu elements",
                call, length, param->name, param->length);
  if (length > 0) REQUIRE_IN(call, values);
  return HALAY_OK;
}

static halay_status write_rounded(const halay_param *param, const float *master, void *room) {
  reduce_spec rounding = conversion(HALAY_F32, param->dtype, 1);
  cpu_convert(&rounding, &(segment){master, room, param->length}, 1);
  TRY(memory_await_weights(param->optimizer));
  return memory_write(param->optimizer, param->data, room, param_bytes(param));
}

halay_status halay_param_write_state(halay_param *param, const char *slot, const float *values,
                                     int64_t length) {
  size_t index = 0;
  TRY(check_access(__func__, param, slot, values, length, &index));
  if (length == 0) return HALAY_OK;
  size_t bytes = param->length * sizeof(float);
  float **written = &param->layout.written_state[index];
  if (!*written) *written = malloc(bytes);
  if (!*written) return OUT_OF_MEMORY("written optimizer state");
  halay_status status = index == SLOT_MASTER ? write_rounded(param, values, *written) : HALAY_OK;
  memcpy(*written, values, bytes);
  param->optimizer->layout.needs_replica_check = true;
  return status;
}

typedef struct state_request {
  const halay_param *param;
  size_t slot;
} state_request;

static void describe_request(const void *argument, mismatch_details *out) {
  const state_request *request = argument;
  details_add(out, "a request for state '%s' of '%s'", slot_name(request->param, request->slot),
              request->param->name);
  state_describe_written(request->param, out);
}

static halay_status read_state(const char *call, halay_param *param, const char *slot,
                               float *values, int64_t length) {
  halay_optimizer *optimizer = param->optimizer;
  state_request request = {.param = param};
  halay_status status = check_access(call, param, slot, values, length, &request.slot);
  status = optimizer_check_call(optimizer, (call_check){.call = call,
                                                        .status = status,
                                                        .describe = describe_request,
                                                        .argument = &request});
  if (status == HALAY_OK) status = non_finite_check(optimizer);
  if (status == HALAY_OK) status = state_accept_written(param);
  if (status == HALAY_OK && request.slot == SLOT_MASTER && optimizer->layout.needs_replica_check)
    status = state_refresh_masters(optimizer);
  return status == HALAY_OK ? state_gather(param, request.slot, values) : status;
}

halay_status halay_param_read_state(halay_param *param, const char *slot, float *values,
                                    int64_t length) {
  REQUIRE(param);
  RETURN_AS_EXCLUSIVE_CALL(param->optimizer->context,
                           read_state(__func__, param, slot, values, length));
}

int64_t halay_param_update_count(const halay_param *param) {
  if (param_check_trained(param, __func__) != HALAY_OK) return -1;
  return clip_result_await(param->optimizer) == HALAY_OK ? param->updates.count : -1;
}

halay_status halay_param_set_update_count(halay_param *param, int64_t count) {
  TRY(param_check_trained(param, __func__));
  if (count < 0 || count > INT64_MAX / 2)
    return FAIL(HALAY_ERROR_ARGUMENT, "the update count of '%s' cannot be %" PRId64, param->name,
                count);
  TRY(clip_result_await(param->optimizer));
  set_update_count(param, count);
  param->optimizer->layout.needs_replica_check = true;
  return HALAY_OK;
}
