#include "runtime/step/clip_result.h"

#include "runtime/memory.h"
#include "runtime/model/groups.h"

#include <math.h>

_Static_assert(MAX_STEPS_TO_TAKE_BACK >= 2 * COPY_BUFFER_COUNT,
               "a step waits for the upload of COPY_BUFFER_COUNT steps before it");

static void take_back_step(halay_optimizer *optimizer) {
  optimizer->steps.report.step = --optimizer->steps.applied;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    halay_param *param = trained_at(optimizer, i);
    param->updates.count -= param->updates.recent & 1;
    param->updates.recent >>= 1;
  }
  groups_restore_corrections(optimizer, optimizer->steps.applied);
  optimizer->steps.report.skipped |= optimizer->steps.report.applied;
  optimizer->steps.report.applied = false;
}

halay_status clip_result_read_non_finite(halay_optimizer *optimizer) {
  if (!optimizer->work.tables.scalars) return HALAY_OK;
  kernel_non_finite *record = &optimizer->work.device.tables->scalars->non_finite;
  kernel_non_finite found;
  TRY(memory_read(optimizer, &found, record, sizeof found));
  if (!found.in_weights && !found.in_gradient) return HALAY_OK;
  for (uint32_t i = 0; i < found.skipped_steps; i++) take_back_step(optimizer);
  if (!optimizer->steps.non_finite.in_weights)
    optimizer->steps.non_finite.in_weights = found.in_weights;
  if (found.in_gradient) optimizer->steps.non_finite.in_gradient = found.in_gradient;
  /* The read has waited for every step, so no copy to the pinned record is still on its way. */
  optimizer->work.device.clip_result->non_finite = (kernel_non_finite){0};
  return allocator_of(optimizer)->zero(allocator_of(optimizer), record, sizeof *record,
                                       optimizer->stream);
}

halay_status clip_result_await(halay_optimizer *optimizer) {
  if (!optimizer->steps.has_unread_clip_result) return HALAY_OK;
  TRY(memory_await_copy(optimizer, optimizer->work.device.clip_result_copied));
  const kernel_scalars *result = optimizer->work.device.clip_result;
  optimizer->steps.has_unread_clip_result = false;
  if (optimizer->steps.report.applied) optimizer->steps.report.grad_norm = result->grad_norm;
  if (!optimizer->steps.could_skip)
    return result->skips ? clip_result_read_non_finite(optimizer) : HALAY_OK;
  if (result->skips) take_back_step(optimizer);
  bool overflows =
      result->skips && scaler_is_dynamic(&optimizer->scaler) && !isfinite(result->grad_norm);
  scaler_count_step(&optimizer->scaler, overflows);
  optimizer->steps.spikes_in_a_row =
      result->skips && !overflows ? optimizer->steps.spikes_in_a_row + 1 : 0;
  return HALAY_OK;
}

halay_status clip_result_await_if_skippable(halay_optimizer *optimizer) {
  return optimizer->steps.could_skip || clip_may_skip(optimizer) ? clip_result_await(optimizer)
                                                                 : HALAY_OK;
}
