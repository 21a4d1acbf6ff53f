/* A step from start to end, and its report. */
#include "core/float_mode.h"
#include "core/sized_struct.h"
#include "runtime/gpu/schedule.h"
#include "runtime/gradients.h"
#include "runtime/join.h"
#include "runtime/launch.h"
#include "runtime/memory.h"
#include "runtime/passes.h"
#include "runtime/rules.h"
#include "runtime/step_header.h"

#include <halay/device.h>
#include <math.h>
#include <string.h>

static void begin_update(halay_optimizer *optimizer, double divisor) {
  *optimizer->work.tables.scalars = (kernel_scalars){.grad_scale = (float)(1 / divisor)};
  rules_begin_update(optimizer);
  for (size_t i = 0; i < optimizer->groups.count; i++)
    group_at(optimizer, i)->values.lr_before_change = NO_CORRECTION;
  optimizer->steps++;
}

static halay_status step(halay_optimizer *optimizer, halay_status status) {
  double divisor = 0;
  TRY(step_header_exchange(optimizer, status, &divisor));
  bool is_on_gpu = optimizer->context->gpu != NULL;
  TRY(is_on_gpu ? gpu_passes_gather(optimizer) : gradients_complete_all(optimizer));
  gradients_forget_batch(optimizer);

  bool applies = divisor > 0 && memchr(optimizer->work.is_active, true, optimizer->trained.count);
  optimizer->report = (halay_step_report){.size = sizeof optimizer->report,
                                          .applied = applies,
                                          .step = optimizer->steps + applies,
                                          .lr = group_at(optimizer, 0)->values.hypers[HYPER_LR],
                                          .momentum = rules_momentum(group_at(optimizer, 0)),
                                          .grad_norm = NAN};
  optimizer->has_unread_norm = applies && max_grad_norm(optimizer) > 0;
  if (applies) begin_update(optimizer, divisor);
  if (is_on_gpu) return gpu_passes_update(optimizer, applies);
  return applies ? cpu_passes_update(optimizer) : HALAY_OK;
}

halay_status step_take(halay_optimizer *optimizer, halay_status status) {
  fenv_t callers = float_mode_reset();
  status = step(optimizer, status);
  float_mode_restore(&callers);
  if (status == HALAY_OK) optimizer->context->engine->step++;
  return status;
}

static halay_status lead_step(halay_optimizer *optimizer, const halay_step_report *report) {
  if (engine_has_joined_ranks(optimizer->context->engine)) TRY(join_brief_the_joined(optimizer));
  return step_take(optimizer, sized_struct_check("halay_step_report", report));
}

halay_status step_read_norm(halay_optimizer *optimizer) {
  if (!optimizer->has_unread_norm) return HALAY_OK;
  TRY(memory_read(optimizer, &optimizer->report.grad_norm,
                  &device_tables(optimizer)->scalars->grad_norm, sizeof(double)));
  optimizer->has_unread_norm = false;
  return HALAY_OK;
}

static halay_status write_report(halay_optimizer *optimizer, halay_step_report *report) {
  if (!report) return HALAY_OK;
  TRY(step_read_norm(optimizer));
  sized_struct_write(report, &optimizer->report, sizeof optimizer->report);
  return HALAY_OK;
}

halay_status halay_step_async(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  engine *owner = optimizer->context->engine;
  TRY(engine_begin_turn(owner, "halay_step"));
  TRY(engine_end_turn(owner, lead_step(optimizer, report)));
  return write_report(optimizer, report);
}

halay_status halay_step(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  TRY(halay_step_async(optimizer, report));
  return schedule_await_all(optimizer);
}

halay_status halay_last_step_report(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  REQUIRE(report);
  TRY(sized_struct_check("halay_step_report", report));
  TRY(context_begin_call(optimizer->context, __func__));
  if (optimizer->report.size == 0)
    return FAIL(HALAY_ERROR_ORDER, "%s: there has been no step", __func__);
  return write_report(optimizer, report);
}
