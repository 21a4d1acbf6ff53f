#include "runtime/step/checks/non_finite.h"

#include "runtime/memory.h"
#include "runtime/sharding/state.h"
#include "runtime/step/clip_result.h"

#include <inttypes.h>

/* ---- Telling the program. */

halay_status non_finite_report(halay_optimizer *optimizer, const char *call) {
  const kernel_non_finite *known = &optimizer->steps.non_finite;
  step_and_tensor found = optimizer->steps.reported =
      known->in_weights ? known->in_weights : known->in_gradient;
  const char *name = trained_at(optimizer, tensor_of(found))->name;
  if (known->in_weights)
    return FAIL(HALAY_ERROR_NOT_FINITE,
                "%s: in step %" PRIu32 " the gradient of '%s' was not finite, or its new weights "
                "were not, which has ruined the weights; load a checkpoint. With max_grad_norm "
                "set after the load, a step on such a gradient changes nothing",
                call, step_of(found), name);
  return FAIL(HALAY_ERROR_NOT_FINITE,
              "%s: in step %" PRIu32 " the gradient of '%s' was not finite, or its norm "
              "overflowed; that step has changed nothing%s",
              call, step_of(found), name,
              step_of(found) == (uint32_t)optimizer->steps.taken ? "" : ", nor has any since");
}

static bool has_unreported_skip(const halay_optimizer *optimizer) {
  return optimizer->steps.non_finite.in_gradient &&
         optimizer->steps.non_finite.in_gradient != optimizer->steps.reported;
}

halay_status non_finite_report_skipped(halay_optimizer *optimizer) {
  if (optimizer->steps.non_finite.in_weights || !has_unreported_skip(optimizer)) return HALAY_OK;
  return non_finite_report(optimizer, "halay_step");
}

/* ---- Telling the other ranks. */

bool non_finite_is_known(const halay_optimizer *optimizer) {
  if (optimizer->steps.non_finite.in_weights || optimizer->steps.non_finite.in_gradient)
    return true;
  if (!optimizer->work.device.clip_result) return false;
  /* A GPU may be writing this copy, so it is only a hint to wait and read the record. */
  const volatile kernel_non_finite *copy = &optimizer->work.device.clip_result->non_finite;
  return copy->in_weights || copy->in_gradient;
}

static halay_status read_record(halay_optimizer *optimizer) {
  TRY(clip_result_await(optimizer));
  return clip_result_read_non_finite(optimizer);
}

/* Only a shard's holders see a bad update, so this tells all ranks of the earliest one. Every rank
 * has seen any skipped step, since they all compute the same norm. */
static halay_status allgather_records(halay_optimizer *optimizer, bool *is_unreported) {
  const halay_context *context = optimizer->context;
  kernel_non_finite *known = &optimizer->steps.non_finite;
  call_check mine = {.call = this_thread()->call, .status = read_record(optimizer)};
  mine.number = known->in_weights;
  /* The flag says that a skipped step is unreported. A joined rank has no program to report to. */
  mine.flags = has_unreported_skip(optimizer) && !optimizer->batch.has_joined;
  TRY(optimizer_check_call(optimizer, mine));

  *is_unreported = false;
  for (int rank = 0; rank < context->topology->size; rank++) {
    const call_header *theirs = &call_headers(context->comm)[rank];
    if (theirs->number > known->in_weights) known->in_weights = theirs->number;
    *is_unreported |= theirs->flags != 0;
  }
  if (known->in_weights || !*is_unreported) known->in_gradient = 0;
  if (known->in_weights) *is_unreported = known->in_weights != optimizer->steps.reported;
  return HALAY_OK;
}

/* ---- Recovering. */

static halay_status scan(const halay_optimizer *optimizer, halay_array array, bool *is_finite) {
  if (!*is_finite) return HALAY_OK;
  return halay_all_finite(optimizer->context, &array, 1, is_finite, optimizer->stream);
}

/* Master weights are left out, since they follow the weights that a program writes. */
static halay_status scan_tensor(const halay_param *param, bool *is_finite) {
  const halay_optimizer *optimizer = param->optimizer;
  int64_t length = (int64_t)param->length;
  TRY(scan(optimizer, (halay_array){param->data, length, param->dtype}, is_finite));
  for (size_t slot = 0; slot < SLOT_MASTER; slot++) {
    if (!slot_name(param, slot)) continue;
    float *written = param->layout.written_state[slot];
    float *state = section_at(optimizer, param->layout.section)->state[slot];
    if (written) TRY(scan(optimizer, (halay_array){written, length, HALAY_F32}, is_finite));
    for (state_piece held = {0}; !written && state_next_piece(param, false, &held);)
      TRY(scan(optimizer,
               (halay_array){state + held.stored, (int64_t)(held.end - held.start), HALAY_F32},
               is_finite));
  }
  return HALAY_OK;
}

/* Clears the error if all weights and state are finite again. A frozen
 * tensor is left out, because it may be a mask of infinities. */
static halay_status check_if_repaired(halay_optimizer *optimizer) {
  const halay_context *context = optimizer->context;
  bool is_finite = true;
  halay_status status = memory_await_weights(optimizer);
  for (size_t i = 0; i < optimizer->model.trained.count && status == HALAY_OK; i++)
    if (trained_at(optimizer, i)->updates.recent)
      status = scan_tensor(trained_at(optimizer, i), &is_finite);
  TRY(optimizer_check_call(
      optimizer, (call_check){.call = this_thread()->call, .status = status, .flags = is_finite}));
  for (int rank = 0; rank < context->topology->size; rank++)
    if (!call_headers(context->comm)[rank].flags) return HALAY_OK;
  return non_finite_forget(optimizer);
}

halay_status non_finite_forget(halay_optimizer *optimizer) {
  TRY(read_record(optimizer));
  optimizer->steps.non_finite = (kernel_non_finite){0};
  optimizer->steps.reported = 0;
  return HALAY_OK;
}

/* ---- The checks. */

halay_status non_finite_share(halay_optimizer *optimizer, bool *is_refused) {
  TRY(allgather_records(optimizer, is_refused));
  if (*is_refused || !optimizer->steps.non_finite.in_weights) return HALAY_OK;
  TRY(check_if_repaired(optimizer));
  *is_refused = optimizer->steps.non_finite.in_weights != 0;
  return HALAY_OK;
}

halay_status non_finite_share_after_update(halay_optimizer *optimizer, bool *is_refused) {
  TRY(clip_result_read_non_finite(optimizer));
  if (optimizer->context->topology->size == 1 && !non_finite_is_known(optimizer)) return HALAY_OK;
  return allgather_records(optimizer, is_refused);
}

/* On CPUs the ranks share their records within the step, so either all know of one or none does. */
static bool may_have_record(const halay_optimizer *optimizer) {
  return optimizer->executor->only_queues || non_finite_is_known(optimizer);
}

halay_status non_finite_check(halay_optimizer *optimizer) {
  const char *call = this_thread()->call;
  bool is_refused = false;
  if (may_have_record(optimizer)) TRY(non_finite_share(optimizer, &is_refused));
  return is_refused ? non_finite_report(optimizer, call) : HALAY_OK;
}

halay_status non_finite_check_unreported(halay_optimizer *optimizer) {
  if (!optimizer->work.gpu) return HALAY_OK;
  /* The program may have destroyed its stream by now, so the default stream is used. */
  stream_handle saved_stream = optimizer->stream;
  bool is_unreported = false;
  TRY(gpu_drain(optimizer->context->gpu));
  optimizer->stream = NULL;
  halay_status status = allgather_records(optimizer, &is_unreported);
  optimizer->stream = saved_stream;
  TRY(status);
  TRY(gpu_drain(optimizer->context->gpu));
  return is_unreported ? non_finite_report(optimizer, this_thread()->call) : HALAY_OK;
}
