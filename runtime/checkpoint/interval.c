#include "runtime/checkpoint/interval.h"

#include "core/util.h"

static const double default_seconds = 600;

/* 0 if the saves follow the steps alone. */
static double seconds_of(const halay_checkpoints *self) {
  return interval_is_given(self) ? self->options.every_seconds : default_seconds;
}

void interval_restart(halay_checkpoints *self) {
  self->latest_step = self->optimizer->steps.taken;
  self->latest_time = now_seconds();
  self->due_step = 0;
  self->has_unsaved_changes = false;
  self->has_checkpoint = true;
}

bool interval_has_passed(const halay_checkpoints *self) {
  return self && self->due_step == 0 && seconds_of(self) > 0 &&
         now_seconds() - self->latest_time >= seconds_of(self);
}

/* Optimizers that step in turn must save the same step, or they could not resume together. One of
 * them may already be past its chance to save this step, so they all take the next. */
void interval_plan_saves(const halay_optimizer *optimizer) {
  const list *all = &optimizer->context->optimizers;
  size_t folders = 0;
  for (size_t i = 0; i < all->count; i++)
    folders += ((const halay_optimizer *)all->items[i])->checkpoints != NULL;
  for (size_t i = 0; i < all->count; i++) {
    const halay_optimizer *one = all->items[i];
    if (!one->checkpoints || one->checkpoints->due_step > 0 || seconds_of(one->checkpoints) == 0)
      continue;
    int64_t taken =
        one->steps.taken < optimizer->steps.taken ? one->steps.taken : optimizer->steps.taken;
    one->checkpoints->due_step = taken + (folders > 1 ? 2 : 1);
  }
}

static bool is_due(const halay_checkpoints *self) {
  int64_t steps = self->optimizer->steps.taken;
  int64_t every = self->options.every_steps;
  if (self->optimizer->stop.is_agreed || (self->due_step > 0 && steps >= self->due_step))
    return true;
  if (every > 0) return steps / every > (self->latest_step > 0 ? self->latest_step / every : 0);
  /* With no options at all, a first save at once shows whether the disk can hold one. */
  return !interval_is_given(self) && !self->has_callback && !self->has_checkpoint;
}

bool halay_checkpoints_is_due(const halay_checkpoints *checkpoints) {
  REQUIRE_OR(checkpoints, false);
  const halay_optimizer *optimizer = checkpoints->optimizer;
  return !checkpoints->options.loads_only && !optimizer->steps.has_joined_ranks &&
         checkpoints->latest_step != optimizer->steps.taken && is_due(checkpoints);
}
