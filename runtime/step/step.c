#include "runtime/step/step.h"

#include "core/os/float_mode.h"
#include "runtime/model/groups.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/sharding/borrowed.h"
#include "runtime/step/batch/partial_sums.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/header.h"
#include "runtime/step/loss_scale/overflow.h"

#include <string.h>

/* ---- Before the update. */

/* Without this limit, a diverged run or too low a skip_grad_norm would skip every step to its end.
 */
enum { MAX_SPIKES_IN_A_ROW = 100 };

static halay_status check_spikes(halay_optimizer *optimizer) {
  if (optimizer->steps.spikes_in_a_row < MAX_SPIKES_IN_A_ROW) return HALAY_OK;
  optimizer->steps.spikes_in_a_row = 0;
  return FAIL(HALAY_ERROR_ARGUMENT,
              "halay_step: skip_grad_norm is %g, and has skipped the last %d steps; the latest "
              "gradient norm was %g",
              (double)skip_grad_norm(optimizer), MAX_SPIKES_IN_A_ROW,
              optimizer->steps.report.grad_norm);
}

/* What each rank does alone. A failure still reaches the header, and so the other ranks. */
static halay_status prepare(halay_optimizer *optimizer) {
  TRY(optimizer_check_ready(optimizer, "halay_step"));
  workspace_assign_norm_indices(&optimizer->work, &optimizer->layout.plan);
  /* A step without clipping ignores a GPU's flag that an earlier step was skipped, so the host must
   * read that step's result first. */
  TRY(needs_norm_pass(optimizer) ? clip_result_await_if_skippable(optimizer)
                                 : clip_result_await(optimizer));
  if (optimizer->batch.use == BATCH_WITHDRAW) return HALAY_OK;
  TRY(check_spikes(optimizer));
  TRY(groups_follow_schedules(optimizer));
  if (scaler_is_out_of_skips(&optimizer->scaler, 0) && !batch_is_unused(&optimizer->batch))
    TRY(overflow_check_own_gradients(optimizer));
  return feeds_begin_step(optimizer);
}

/* A rank that knows of an earlier non-finite step fails the header, which tells the others at no
 * cost to healthy steps. All ranks then take back the same steps, and exchange the header again. */
static halay_status exchange_header(halay_optimizer *optimizer, halay_status own, bool is_async,
                                    double *divisor, bool *is_refused) {
  halay_status status = own == HALAY_OK ? prepare(optimizer) : own;
  if (status == HALAY_OK && non_finite_is_known(optimizer))
    status = FAIL(HALAY_ERROR_NOT_FINITE, "halay_step: an earlier step was not finite");
  status = step_header_exchange(optimizer, status, is_async, divisor);
  if (status != HALAY_ERROR_NOT_FINITE) return status;
  feeds_abandon_step(optimizer);
  TRY(non_finite_share(optimizer, is_refused));
  return step_header_exchange(optimizer, own == HALAY_OK ? prepare(optimizer) : own, is_async,
                              divisor);
}

/* ---- The update. */

/* Counts an update for each active tensor, and points the tensor at its coefficients. */
static void fill_coefficients(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  for (size_t i = 0; i < optimizer->model.groups.count; i++)
    memset(group_at(optimizer, i)->shared_coefficients, 0,
           sizeof group_at(optimizer, i)->shared_coefficients);
  work->coefficient_count = 0;
  for (size_t tensor = 0; tensor < optimizer->model.trained.count; tensor++) {
    work->tables.updates[tensor].coefficients_index = NOT_UPDATED;
    halay_param *param = trained_at(optimizer, tensor);
    param->updates.recent = param->updates.recent << 1 | (work->is_active[tensor] != 0);
    if (!work->is_active[tensor]) continue;
    struct shared_coefficients *shared =
        &param->group->shared_coefficients[param->no_decay][param->no_adapt];
    if (shared->update_count != ++param->updates.count) {
      const group_values *group = &param->group->values;
      double decay = param->no_decay ? 0 : group->hypers[HYPER_WEIGHT_DECAY];
      *shared =
          (struct shared_coefficients){param->updates.count, (uint32_t)work->coefficient_count++};
      work->tables.coefficients[shared->index] = algorithm_of(param)->coefficients(
          (update_inputs){group, param->updates.count, decay, param->no_adapt});
    }
    work->tables.updates[tensor] =
        (kernel_update){shared->index, work->tables.coefficients[shared->index].lr};
  }
}

/* The step now counts as applied. If its kernels skip it, clip_result.c takes that back. */
static void fill_tables(halay_optimizer *optimizer, double divisor) {
  scale_factors loss = loss_scale_factors(optimizer->scaler.current.scale);
  *optimizer->work.tables.scalars = (kernel_scalars){.step = (uint32_t)(optimizer->steps.taken + 1),
                                                     .unscale = (float)loss.power_of_two,
                                                     .grad_scale = (float)(loss.rest / divisor)};
  fill_coefficients(optimizer);
  groups_use_corrections(optimizer, optimizer->steps.applied++);
  optimizer->steps.has_unread_clip_result |= needs_norm_pass(optimizer);
  optimizer->steps.could_skip = clip_may_skip(optimizer);
}

static halay_status run_phase(halay_optimizer *optimizer, const algorithm_descriptor *algorithm,
                              step_phase phase) {
  const step_executor *executor = optimizer->executor;
  if (phase.kind == PASS) return executor->run_pass(optimizer, phase.op, algorithm);
  return phase.kind == NORM_PHASE ? executor->run_norm_phase(optimizer, phase.op)
                                  : executor->run_matrix_phase(optimizer, algorithm);
}

/* One clip covers all tensors, and then each algorithm updates its own sections. */
static halay_status run_phases(halay_optimizer *optimizer) {
  TRY(optimizer->executor->begin_update(optimizer));
  if (needs_norm_pass(optimizer)) {
    TRY(optimizer->executor->run_pass(optimizer, KERNEL_SUM_NORM, ALL_ALGORITHMS));
    TRY(optimizer->executor->run_norm_phase(optimizer, KERNEL_CLIP));
  }
  for (size_t i = 0; i < optimizer->model.algorithms.count; i++) {
    const algorithm_descriptor *algorithm = optimizer->model.algorithms.items[i];
    for (size_t phase = 0; phase < algorithm->phase_count; phase++)
      TRY(run_phase(optimizer, algorithm, algorithm->phases[phase]));
  }
  return HALAY_OK;
}

static void begin_report(halay_optimizer *optimizer, bool applies) {
  const algorithm_descriptor *algorithm = group_at(optimizer, 0)->algorithm;
  const group_values *first = &group_at(optimizer, 0)->values;
  optimizer->steps.report =
      (halay_step_report){.size = sizeof(halay_step_report),
                          .applied = applies,
                          .skipped = optimizer->batch.agreed.use == BATCH_SKIP,
                          .step = optimizer->steps.applied + applies,
                          .lr = first->hypers[HYPER_LR],
                          .momentum = algorithm->momentum ? algorithm->momentum(first) : 0,
                          .grad_norm = NAN,
                          .loss_scale = optimizer->scaler.current.scale};
}

static void forget_progress(halay_optimizer *optimizer) {
  memset(optimizer->work.progress, 0,
         optimizer->layout.plan.bucket_count * sizeof(bucket_progress));
}

static halay_status update(halay_optimizer *optimizer, double divisor, bool applies) {
  TRY(borrowed_update_table(optimizer, 0, optimizer->model.trained.count));
  /* A rank may join after it has marked borrowed gradients ready, and those must not count. */
  if (optimizer->steps.has_joined_ranks && optimizer->layout.borrows_gradients)
    forget_progress(optimizer);
  if (applies) TRY(partial_sums_regroup(optimizer));
  TRY(optimizer->executor->prepare_gradients(optimizer));
  if (optimizer->batch.agreed.use != BATCH_WITHDRAW) begin_report(optimizer, applies);
  /* One rank's gradients then stand for the sum of all ranks'. */
  if (optimizer->batch.agreed.are_gradients_equal) divisor /= optimizer->context->topology->size;
  if (applies) {
    fill_tables(optimizer, divisor);
    TRY(run_phases(optimizer));
  }
  return optimizer->executor->end_update(optimizer, applies);
}

/* ---- The whole step. */

/* A step that is refused because of an earlier non-finite step still empties its batch. */
static halay_status step(halay_optimizer *optimizer, halay_status status, bool is_async) {
  double divisor = 0;
  bool is_refused = false;
  TRY(exchange_header(optimizer, status, is_async, &divisor, &is_refused));
  batch_use use = optimizer->batch.agreed.use;
  if (use != BATCH_APPLY) memset(optimizer->work.is_active, 0, optimizer->model.trained.count);
  bool is_out_of_skips = use == BATCH_APPLY && scaler_is_out_of_skips(&optimizer->scaler, 0);
  bool applies = !is_refused && divisor > 0 &&
                 memchr(optimizer->work.is_active, true, optimizer->model.trained.count);
  TRY(update(optimizer, divisor, applies));
  /* CPUs have the step's results already. A GPU's are read when a later call needs them. */
  if (!optimizer->executor->only_queues && !is_refused) {
    TRY(clip_result_await(optimizer));
    TRY(non_finite_share_after_update(optimizer, &is_refused));
  }
  borrowed_forget_gradients(optimizer);
  batch_reset(&optimizer->batch, &optimizer->model.trained);
  forget_progress(optimizer);
  TRY(feeds_end_step(optimizer, applies));
  bool counts = use != BATCH_WITHDRAW;
  optimizer->steps.taken += counts;
  optimizer->context->engine->step += counts;
  if (is_refused) return non_finite_report(optimizer, "halay_step");
  return is_out_of_skips ? overflow_check_sum(optimizer) : HALAY_OK;
}

halay_status step_take(halay_optimizer *optimizer, halay_status status, bool is_async) {
  fenv_t saved_mode = float_mode_reset();
  status = step(optimizer, status, is_async);
  float_mode_restore(&saved_mode);
  if (status == HALAY_OK) return status;
  feeds_abandon_step(optimizer);
  /* A loop does not save after a failed step, so a stop waits for the next step that succeeds. */
  if (status == HALAY_ERROR_NOT_FINITE) {
    optimizer->stop.is_requested |= optimizer->stop.is_agreed;
    optimizer->stop.is_agreed = false;
  }
  return status;
}

void step_resume_from(halay_optimizer *optimizer, int64_t taken, int64_t applied) {
  optimizer->steps.taken = taken;
  optimizer->steps.applied = applied;
  optimizer->context->engine->step = taken + 1;
  optimizer->stop.is_agreed = optimizer->work.has_checksum = false;
}
