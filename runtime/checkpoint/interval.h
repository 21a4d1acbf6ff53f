/* When a save is due. Steps are the same on all ranks but clocks are not, so a rank whose time is
 * up says so in a step's header, and all ranks then turn that into a step to save after. */
#ifndef HALAY_RUNTIME_CHECKPOINT_INTERVAL_H
#define HALAY_RUNTIME_CHECKPOINT_INTERVAL_H

#include "runtime/checkpoint/checkpoints.h"

static inline bool interval_is_given(const halay_checkpoints *self) {
  return self->options.every_steps > 0 || self->options.every_seconds > 0;
}

/* After a save or a load. */
void interval_restart(halay_checkpoints *self);
/* By this rank's clock. False for NULL. */
bool interval_has_passed(const halay_checkpoints *self);
/* On all ranks, in a step of `optimizer` in which some rank's interval has passed. */
void interval_plan_saves(const halay_optimizer *optimizer);

#endif
