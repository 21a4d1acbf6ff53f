#include "runtime/decision.h"

#include "runtime/gpu/workspace.h"
#include "runtime/loss_scale.h"

static void take_back_step(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->trained.count; i++)
    trained_at(optimizer, i)->update_count -= trained_at(optimizer, i)->was_updated;
  for (size_t i = 0; i < optimizer->groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    if (group->spent_correction != NO_CORRECTION)
      group->values.lr_before_change = group->spent_correction;
  }
  optimizer->report.step = --optimizer->steps;
  optimizer->report.applied = false;
  optimizer->report.skipped = true;
}

halay_status decision_await(halay_optimizer *optimizer) {
  if (!optimizer->has_unread_decision) return HALAY_OK;
  const gpu_workspace *on_gpu = optimizer->work.on_gpu;
  if (on_gpu) TRY(gpu_await(on_gpu->owner, on_gpu->decision_copied));
  const kernel_scalars *decided =
      on_gpu ? &on_gpu->pinned->decision : optimizer->work.tables.scalars;
  optimizer->has_unread_decision = false;
  optimizer->report.grad_norm = decided->grad_norm;
  if (decided->skips) take_back_step(optimizer);
  bool is_at_floor = optimizer->loss_scale.scale <= optimizer->loss_scale.min_scale;
  optimizer->skips_at_floor = decided->skips && is_at_floor ? optimizer->skips_at_floor + 1 : 0;
  loss_scale_advance(&optimizer->loss_scale, !decided->skips);
  return HALAY_OK;
}

halay_status decision_settle(halay_optimizer *optimizer) {
  return may_skip(optimizer) ? decision_await(optimizer) : HALAY_OK;
}
