#include "runtime/step/clip_result.h"

#include "runtime/memory.h"
#include "runtime/step/gpu/workspace.h"
#include "runtime/step/launch.h"
#include "runtime/step/loss_scale.h"

static void take_back_step(halay_optimizer *optimizer) {
  optimizer->report.step = --optimizer->steps;
  for (size_t i = 0; i < optimizer->trained.count; i++) {
    halay_param *param = trained_at(optimizer, i);
    param->update_count -= param->recent_updates & 1;
    param->recent_updates >>= 1;
  }
  for (size_t i = 0; i < optimizer->groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    double spent = group->spent_corrections[optimizer->steps % MAX_STEPS_TO_TAKE_BACK];
    if (spent != NO_CORRECTION) group->values.lr_before_change = spent;
  }
  optimizer->report.skipped |= optimizer->report.applied;
  optimizer->report.applied = false;
}

halay_status clip_result_read_non_finite(halay_optimizer *optimizer) {
  if (!optimizer->work.tables.scalars) return HALAY_OK;
  kernel_non_finite *record = &device_tables(optimizer)->scalars->non_finite;
  kernel_non_finite found;
  TRY(memory_read(optimizer, &found, record, sizeof found));
  if (!found.ruined && !found.dropped) return HALAY_OK;
  for (uint32_t i = 0; i < found.dropped_steps; i++) take_back_step(optimizer);
  if (!optimizer->non_finite.ruined) optimizer->non_finite.ruined = found.ruined;
  if (found.dropped) optimizer->non_finite.dropped = found.dropped;
  /* The read has waited for every step, so no copy to the pinned record is still on its way. */
  if (optimizer->work.on_gpu)
    optimizer->work.on_gpu->pinned->clip_result.non_finite = (kernel_non_finite){0};
  return device_of(optimizer)->zero(device_of(optimizer), record, sizeof *record,
                                    optimizer->stream);
}

halay_status clip_result_await(halay_optimizer *optimizer) {
  if (!optimizer->has_unread_clip_result) return HALAY_OK;
  const gpu_workspace *on_gpu = optimizer->work.on_gpu;
  if (on_gpu) TRY(gpu_await(on_gpu->gpu, on_gpu->clip_result_copied));
  const kernel_scalars *decided =
      on_gpu ? &on_gpu->pinned->clip_result : optimizer->work.tables.scalars;
  optimizer->has_unread_clip_result = false;
  if (optimizer->report.applied) optimizer->report.grad_norm = decided->grad_norm;
  if (!may_skip(optimizer))
    return decided->skips ? clip_result_read_non_finite(optimizer) : HALAY_OK;
  if (decided->skips) take_back_step(optimizer);
  bool is_at_floor = optimizer->loss_scale.scale <= optimizer->loss_scale.min_scale;
  optimizer->skips_at_floor = decided->skips && is_at_floor ? optimizer->skips_at_floor + 1 : 0;
  loss_scale_advance(&optimizer->loss_scale, !decided->skips);
  return HALAY_OK;
}

halay_status clip_result_settle(halay_optimizer *optimizer) {
  return may_skip(optimizer) ? clip_result_await(optimizer) : HALAY_OK;
}
