/* The public calls that take a step. A rank that has joined still owns its shards, so it takes
 * every step with the others, from inside halay_join. */
#include "core/sized_struct.h"
#include "runtime/memory.h"
#include "runtime/model/groups.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/step.h"

#include <halay/device.h>

static halay_status share_hyperparameters(halay_context *context, halay_optimizer *optimizer) {
  int root = first_active_rank(context->comm);
  const call_header *theirs = &call_headers(context->comm)[root];
  halay_status status = HALAY_OK;
  if (!optimizer || optimizer->model.groups.count != theirs->number)
    status = FAIL(
        HALAY_ERROR_MISMATCH,
        "halay_step: rank %d steps optimizer %u with %zu group(s), which this rank does not have",
        root, theirs->optimizer_number, (size_t)theirs->number);
  if (status == HALAY_OK) status = clip_result_await_if_skippable(optimizer);
  TRY(share_status(context->comm, status));
  loss_scaler *from_root = &context->incoming_scaler;
  *from_root = optimizer->scaler;
  TRY(comm_broadcast(context->comm, from_root, sizeof *from_root, root));
  /* An active rank keeps its own scale, so that the step's header finds any that differs. */
  if (!optimizer->batch.has_joined) from_root->current = optimizer->scaler.current;
  scaler_restore(&optimizer->scaler, *from_root);
  return groups_broadcast(optimizer, root, optimizer->batch.has_joined);
}

/* Tells the ranks that have joined which optimizer steps, and gives them its hyperparameters, which
 * their own loops no longer set. */
static halay_status send_to_joined_ranks(halay_optimizer *optimizer) {
  halay_context *context = optimizer->context;
  TRY(check_call(context->comm, &(call_check){.call = "halay_step",
                                              .optimizer_number = optimizer->number,
                                              .number = optimizer->model.groups.count,
                                              .flags = CALL_ADMITS_JOINED}));
  return share_hyperparameters(context, optimizer);
}

static halay_status write_report(halay_optimizer *optimizer, halay_step_report *report) {
  if (!report) return HALAY_OK;
  TRY(clip_result_await(optimizer));
  sized_struct_write(report, &optimizer->steps.report, sizeof optimizer->steps.report);
  return non_finite_report_skipped(optimizer);
}

static halay_status step_and_report(halay_optimizer *optimizer, halay_step_report *report,
                                    bool is_async) {
  op_engine *engine = optimizer->context->engine;
  TRY(engine_begin_exclusive_call(engine, "halay_step"));
  halay_status status =
      engine_has_joined_ranks(engine) ? send_to_joined_ranks(optimizer) : HALAY_OK;
  if (status == HALAY_OK)
    status = step_take(optimizer, sized_struct_check("halay_step_report", report), is_async);
  TRY(engine_end_exclusive_call(engine, status));
  return write_report(optimizer, report);
}

halay_status halay_step_async(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  return step_and_report(optimizer, report, true);
}

halay_status halay_step(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  halay_status status = step_and_report(optimizer, report, false);
  if (status == HALAY_OK || status == HALAY_ERROR_NOT_FINITE) TRY(memory_await_weights(optimizer));
  return status;
}

halay_status halay_withdraw_gradients(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  if (!optimizer->layout.borrows_gradients)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s needs the option borrows_gradients", __func__);
  batch_use before = optimizer->batch.use;
  batch_set_use(&optimizer->batch, BATCH_WITHDRAW);
  halay_status status = halay_step(optimizer, NULL);
  batch_set_use(&optimizer->batch, before);
  return status;
}

halay_status halay_last_step_report(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  REQUIRE(report);
  TRY(sized_struct_check("halay_step_report", report));
  TRY(context_begin_call(optimizer->context, __func__));
  if (optimizer->steps.report.size == 0)
    return FAIL(HALAY_ERROR_ORDER, "%s: there has been no step", __func__);
  return write_report(optimizer, report);
}

static halay_optimizer *find_optimizer(const halay_context *context, uint32_t number) {
  for (size_t i = 0; i < context->optimizers.count; i++)
    if (((halay_optimizer *)context->optimizers.items[i])->number == number)
      return context->optimizers.items[i];
  return NULL;
}

/* A joined rank runs this for each exclusive call of the others. A call other than a step fails on
 * all ranks, since the headers differ. */
static halay_status step_as_joined_rank(void *argument) {
  halay_context *context = argument;
  TRY(check_call(context->comm, &(call_check){.call = "halay_join", .flags = CALL_IS_JOINED}));
  halay_optimizer *optimizer = find_optimizer(
      context, call_headers(context->comm)[first_active_rank(context->comm)].optimizer_number);
  this_thread()->call = "halay_step";
  if (!optimizer) return share_hyperparameters(context, NULL);
  batch_set_joined(&optimizer->batch, true);
  halay_status status = share_hyperparameters(context, optimizer);
  if (status == HALAY_OK) status = step_take(optimizer, HALAY_OK, false);
  batch_set_joined(&optimizer->batch, false);
  if (status == HALAY_OK || status == HALAY_ERROR_NOT_FINITE) TRY(memory_await_weights(optimizer));
  return status;
}

/* A joined rank's steps return to nobody, so here it learns of one that ruined the weights. */
static halay_status end_join(halay_optimizer *optimizer) {
  step_and_tensor bad_update = optimizer->steps.non_finite.in_weights;
  bool missed_error =
      optimizer->steps.has_joined_ranks && bad_update && bad_update == optimizer->steps.reported;
  optimizer->steps.has_joined_ranks = false;
  return missed_error ? non_finite_report(optimizer, "halay_join") : HALAY_OK;
}

halay_status halay_join(halay_context *context, int *last_rank) {
  REQUIRE(context);
  for (size_t i = 0; i < context->optimizers.count; i++) {
    const halay_optimizer *optimizer = context->optimizers.items[i];
    if (!optimizer->layout.borrows_gradients) TRY(batch_check_empty(&optimizer->batch, __func__));
  }
  TRY(engine_join_or_leave(context->engine, context->engine->global_set, MEMBER_JOINED, __func__,
                           step_as_joined_rank, context));
  if (last_rank) *last_rank = context->engine->last_to_join;
  halay_status status = HALAY_OK;
  for (size_t i = 0; i < context->optimizers.count; i++)
    status = first_failure(end_join(context->optimizers.items[i]), status);
  return status;
}
