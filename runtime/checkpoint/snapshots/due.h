/* When a snapshot is due, for a halay_checkpoints that has the option snapshot_every_steps. */
#pragma once

#include "runtime/checkpoint/checkpoints.h"

/* Whether the option is set, and halayrun keeps snapshots. This is false for NULL. */
bool snapshots_are_automatic(const halay_checkpoints *self);
/* Whether this rank knows of a coming restart: halayrun has asked for one, or a signal has come. */
bool snapshots_want_restart(const halay_checkpoints *self);
/* All ranks call this in a step in which some rank wants a restart. */
void snapshots_agree_on_restart(halay_checkpoints *self);
/* All ranks get the same answer. */
bool snapshot_is_due(const halay_checkpoints *self);
/* Fails if other checkpoints of this context have the option. */
halay_status snapshots_check_no_others(const halay_checkpoints *self);
