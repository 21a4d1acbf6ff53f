/* Decides whether another attempt follows one that has ended, and reports each change. */
#pragma once

#include "launch/supervisor/attempt.h"

/* Returns whether the job goes on. */
bool restarts_decide(attempt *ended);
/* Prints the latest change with its outcome, unless it has been printed. `outcome` may be NULL. */
void restarts_report(job *self, const char *outcome);
/* Handles MSG_RANKS_BEGIN_TRAINING. Where only a snapshot shows that, `step` is NULL. */
void restarts_note_training(attempt *self, const char *step);
/* Handles MSG_RANKS_AWAIT_RESTART. */
void restarts_note_waiting_ranks(attempt *self);
