/* When to save, and the collective part of a save. async_save.h has the part that runs in the
 * background.
 *
 * Step counts are equal on all ranks but clocks are not. So a rank whose interval has passed sets a
 * flag in the step's call check, and all ranks then choose the same step to save after. */
#pragma once

#include "runtime/checkpoint/checkpoints.h"

bool save_has_interval(const halay_checkpoints *self);
/* Starts the next interval, after a save or a load. */
void save_restart_interval(halay_checkpoints *self);
/* After a snapshot's load, makes the interval count from `newest`, the name of the folder's newest
 * checkpoint or "". Otherwise frequent restarts could put off every save. */
void save_continue_interval(halay_checkpoints *self, const char *newest);
/* Goes by this rank's clock, and is false for NULL. */
bool save_interval_has_passed(const halay_checkpoints *self);
/* All ranks call this in a step of `optimizer` in which some rank's interval has passed. */
void save_choose_due_steps(const halay_optimizer *optimizer);

/* Local. Refuses a model that no checkpoint can hold, so the job does not fail hours later. */
halay_status save_check_model_fits(halay_checkpoints *self);

/* Collective. A step calls this once the ranks have agreed to take it. NULL is ignored. */
halay_status checkpoints_begin_step(halay_checkpoints *self);
/* Collective, as an exclusive call of its own. Saves unless nothing has changed on any rank. */
halay_status checkpoints_save_if_changed(halay_checkpoints *self);
/* Collective. Waits for any save or snapshot in flight. NULL is ignored. */
halay_status checkpoints_finish(halay_checkpoints *self);
