#include "runtime/checkpoint/snapshots/due.h"

#include "runtime/checkpoint/snapshots/store_client.h"

bool snapshots_are_automatic(const halay_checkpoints *self) {
  return self && self->options.snapshot_every_steps > 0 && store_client_path();
}

bool snapshots_want_restart(const halay_checkpoints *self) {
  return self->snapshots.is_restart_agreed || self->optimizer->stop.has_had_signal ||
         store_client_has_restart_request();
}

void snapshots_agree_on_restart(halay_checkpoints *self) {
  if (self) self->snapshots.is_restart_agreed = true;
}

bool snapshot_is_due(const halay_checkpoints *self) {
  const step_history *steps = &self->optimizer->steps;
  int64_t every = self->options.snapshot_every_steps;
  int64_t latest = self->snapshots.latest_step;
  if (!snapshots_are_automatic(self) || steps->has_joined_ranks || latest == steps->taken)
    return false;
  return self->snapshots.is_restart_agreed || steps->taken / every > latest / every;
}

halay_status snapshots_check_no_others(const halay_checkpoints *self) {
  const list *optimizers = &self->optimizer->context->optimizers;
  for (size_t i = 0; i < optimizers->count; i++) {
    const halay_checkpoints *other = ((const halay_optimizer *)optimizers->items[i])->checkpoints;
    if (other && other != self && other->options.snapshot_every_steps > 0)
      return FAIL(HALAY_ERROR_ORDER, "a job keeps only one snapshot, and other checkpoints have "
                                     "snapshot_every_steps already");
  }
  return HALAY_OK;
}
