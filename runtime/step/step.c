/* A step from start to end, and its report. */
#include "core/os/float_mode.h"
#include "core/sized_struct.h"
#include "runtime/join.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/checks/overflow.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/coefficients.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/gradients.h"
#include "runtime/step/header.h"
#include "runtime/step/loss_scale.h"
#include "runtime/step/overlap.h"
#include "runtime/step/passes.h"

#include <halay/device.h>
#include <math.h>
#include <string.h>

static void begin_update(halay_optimizer *optimizer, double divisor) {
  scale_factors loss = loss_scale_factors(optimizer->loss_scale.scale);
  *optimizer->work.tables.scalars = (kernel_scalars){.step = (uint32_t)(optimizer->steps_taken + 1),
                                                     .unscale = (float)loss.power_of_two,
                                                     .grad_scale = (float)(loss.rest / divisor)};
  coefficients_fill(optimizer);
  for (size_t i = 0; i < optimizer->groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    group->spent_corrections[optimizer->steps % MAX_STEPS_TO_TAKE_BACK] =
        group->values.lr_before_change;
    group->values.lr_before_change = NO_CORRECTION;
  }
  optimizer->steps++;
}

/* What each rank does alone. A failure still reaches the header, and so the others. */
static halay_status prepare(halay_optimizer *optimizer) {
  TRY(optimizer_check_ready(optimizer, "halay_step"));
  workspace_number_norms(&optimizer->work);
  /* A step without clipping ignores a GPU's flag that an earlier step was dropped, so the host must
   * read that step's result first. */
  TRY(needs_norm_pass(optimizer) ? clip_result_settle(optimizer) : clip_result_await(optimizer));
  TRY(groups_follow_schedules(optimizer));
  bool has_no_samples = optimizer->has_sample_weight && optimizer->sample_weight == 0;
  if (loss_scale_is_last_chance(optimizer) && !has_no_samples)
    TRY(overflow_blame_this_rank(optimizer));
  return feeds_begin_step(optimizer);
}

static halay_status update(halay_optimizer *optimizer, double divisor) {
  bool is_on_gpu = optimizer->context->gpu != NULL;
  TRY(is_on_gpu ? gpu_passes_gather(optimizer) : gradients_complete_all(optimizer));
  bool applies = divisor > 0 && memchr(optimizer->work.is_active, true, optimizer->trained.count);
  optimizer->report = (halay_step_report){.size = sizeof optimizer->report,
                                          .applied = applies,
                                          .step = optimizer->steps + applies,
                                          .lr = group_at(optimizer, 0)->values.hypers[HYPER_LR],
                                          .momentum = group_momentum(group_at(optimizer, 0)),
                                          .grad_norm = NAN,
                                          .loss_scale = optimizer->loss_scale.scale};
  optimizer->has_unread_clip_result |= applies && needs_norm_pass(optimizer);
  optimizer->work.measures &= applies;
  if (applies) begin_update(optimizer, divisor);
  if (is_on_gpu) return gpu_passes_update(optimizer, applies);
  if (applies) TRY(cpu_passes_update(optimizer));
  return clip_result_await(optimizer);
}

/* A rank that knows of an earlier non-finite step fails the header, which tells the others at no
 * cost to healthy steps. All then take back the same steps, and exchange the header again. */
static halay_status begin(halay_optimizer *optimizer, halay_status own, double *divisor,
                          bool *is_refused) {
  halay_status status = own == HALAY_OK ? prepare(optimizer) : own;
  if (status == HALAY_OK && non_finite_is_known(optimizer))
    status = FAIL(HALAY_ERROR_NOT_FINITE, "halay_step: an earlier step was not finite");
  status = step_header_exchange(optimizer, status, divisor);
  if (status != HALAY_ERROR_NOT_FINITE) return status;
  feeds_abandon_step(optimizer);
  TRY(non_finite_share(optimizer, is_refused));
  return step_header_exchange(optimizer, own == HALAY_OK ? prepare(optimizer) : own, divisor);
}

/* A step that is refused still uses up its batch, like one that finds the fault itself. */
static halay_status step(halay_optimizer *optimizer, halay_status status) {
  double divisor = 0;
  bool is_refused = false;
  TRY(begin(optimizer, status, &divisor, &is_refused));
  bool is_last_chance = loss_scale_is_last_chance(optimizer);
  TRY(update(optimizer, is_refused ? 0 : divisor));
  if (!optimizer->context->gpu && !is_refused)
    TRY(non_finite_share_after_update(optimizer, &is_refused));
  gradients_forget_batch(optimizer);
  overlap_reset(optimizer);
  TRY(feeds_end_step(optimizer));
  optimizer->steps_taken++;
  optimizer->context->engine->step++;
  if (is_refused) return non_finite_report(optimizer, "halay_step");
  return is_last_chance ? overflow_blame_the_sum(optimizer) : HALAY_OK;
}

halay_status step_take(halay_optimizer *optimizer, halay_status status) {
  fenv_t callers = float_mode_reset();
  status = step(optimizer, status);
  float_mode_restore(&callers);
  if (status == HALAY_OK) return status;
  feeds_abandon_step(optimizer);
  /* A loop does not save after a failed step, so a stop waits for the next that succeeds. */
  if (status == HALAY_ERROR_NOT_FINITE) {
    optimizer->wants_to_stop |= optimizer->should_stop;
    optimizer->should_stop = false;
  }
  return status;
}

static halay_status lead_step(halay_optimizer *optimizer, const halay_step_report *report) {
  if (engine_has_joined_ranks(optimizer->context->engine)) TRY(join_brief_the_joined(optimizer));
  return step_take(optimizer, sized_struct_check("halay_step_report", report));
}

static halay_status write_report(halay_optimizer *optimizer, halay_step_report *report) {
  if (!report) return HALAY_OK;
  TRY(clip_result_await(optimizer));
  sized_struct_write(report, &optimizer->report, sizeof optimizer->report);
  return non_finite_report_dropped(optimizer);
}

static halay_status step_in_turn(halay_optimizer *optimizer, halay_step_report *report,
                                 bool is_async) {
  op_engine *engine = optimizer->context->engine;
  TRY(engine_begin_exclusive_call(engine, "halay_step"));
  optimizer->is_in_async_step = is_async;
  halay_status status = lead_step(optimizer, report);
  optimizer->is_in_async_step = false;
  TRY(engine_end_exclusive_call(engine, status));
  return write_report(optimizer, report);
}

halay_status halay_step_async(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  return step_in_turn(optimizer, report, true);
}

halay_status halay_step(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  halay_status status = step_in_turn(optimizer, report, false);
  if (status == HALAY_OK || status == HALAY_ERROR_NOT_FINITE) TRY(schedule_await_all(optimizer));
  return status;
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

int64_t halay_optimizer_steps_taken(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, -1);
  return optimizer->steps_taken;
}
