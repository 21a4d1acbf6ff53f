#include "runtime/join.h"

#include "runtime/step/checks/non_finite.h"
#include "runtime/step/clip_result.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/gradients.h"

static halay_status share_hyperparameters(halay_context *context, halay_optimizer *optimizer) {
  int leader = first_active_rank(context->comm);
  const call_header *theirs = &call_headers(context->comm)[leader];
  halay_status status = HALAY_OK;
  if (!optimizer || (double)optimizer->groups.count != theirs->weight)
    status = FAIL(
        HALAY_ERROR_MISMATCH,
        "halay_step: rank %d steps optimizer %u with %.0f group(s), which this rank does not have",
        leader, theirs->subject, theirs->weight);
  if (status == HALAY_OK) status = clip_result_settle(optimizer);
  TRY(share_status(context->comm, status));
  halay_loss_scale *scale = &context->briefed_scale;
  *scale = optimizer->loss_scale;
  TRY(comm_broadcast(context->comm, scale, sizeof *scale, leader));
  if (optimizer->has_joined) optimizer->loss_scale = *scale;
  TRY(comm_broadcast(context->comm, &optimizer->skips_at_floor, sizeof(int64_t), leader));
  for (size_t i = 0; i < optimizer->groups.count; i++) {
    group_values *leaders = &context->briefing;
    *leaders = group_at(optimizer, i)->values;
    TRY(comm_broadcast(context->comm, leaders, sizeof *leaders, leader));
    if (optimizer->has_joined) group_at(optimizer, i)->values = *leaders;
  }
  return HALAY_OK;
}

halay_status join_brief_the_joined(halay_optimizer *optimizer) {
  halay_context *context = optimizer->context;
  TRY(check_call(context->comm, &(call_check){.call = "halay_step",
                                              .subject = optimizer->number,
                                              .weight = (double)optimizer->groups.count,
                                              .flags = ADMITS_STAND_BYS}));
  return share_hyperparameters(context, optimizer);
}

static halay_optimizer *find_optimizer(const halay_context *context, uint32_t number) {
  for (size_t i = 0; i < context->optimizers.count; i++)
    if (((halay_optimizer *)context->optimizers.items[i])->number == number)
      return context->optimizers.items[i];
  return NULL;
}

/* Any other call fails on all ranks, since the headers differ. */
static halay_status take_part_in_turn(void *argument) {
  halay_context *context = argument;
  TRY(check_call(context->comm, &(call_check){.call = "halay_join", .flags = STANDS_BY}));
  halay_optimizer *optimizer = find_optimizer(
      context, call_headers(context->comm)[first_active_rank(context->comm)].subject);
  this_thread()->call = "halay_step";
  if (!optimizer) return share_hyperparameters(context, NULL);
  optimizer->has_joined = optimizer->has_had_missing_grad = true;
  halay_status status = share_hyperparameters(context, optimizer);
  if (status == HALAY_OK) status = step_take(optimizer, HALAY_OK);
  optimizer->has_joined = false;
  if (status == HALAY_OK || status == HALAY_ERROR_NOT_FINITE) TRY(schedule_await_all(optimizer));
  return status;
}

halay_status halay_join(halay_context *context, int *last_rank) {
  REQUIRE(context);
  for (size_t i = 0; i < context->optimizers.count; i++)
    TRY(gradients_check_none_waiting(context->optimizers.items[i], __func__));
  TRY(engine_stand_by(context->engine, context->engine->global_set, JOINED, __func__,
                      take_part_in_turn, context));
  if (last_rank) *last_rank = context->engine->last_to_join;
  halay_status status = HALAY_OK;
  for (size_t i = 0; i < context->optimizers.count; i++) {
    halay_optimizer *optimizer = context->optimizers.items[i];
    /* A joined rank's steps return to nobody, so here it learns of one that ruined the weights. */
    step_and_tensor ruined = optimizer->non_finite.ruined;
    if (optimizer->has_joined_ranks && ruined && ruined == optimizer->reported)
      status = non_finite_report(optimizer, __func__);
    optimizer->has_joined_ranks = false;
  }
  return status;
}
