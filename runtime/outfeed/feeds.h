/* What an optimizer puts on outfeeds. A step reserves room for its records before its header. So a
 * full queue fails the step on all ranks, and nothing has changed. */
#pragma once

#include "runtime/optimizer.h"

halay_status feeds_record_micro_batch(halay_optimizer *optimizer);

halay_status feeds_begin_step(halay_optimizer *optimizer);
/* Collective, if the step measures. */
halay_status feeds_end_step(halay_optimizer *optimizer, bool has_updated);
void feeds_abandon_step(halay_optimizer *optimizer);

/* Whether the next step will record gradients, and whether the one under way records statistics. */
bool feeds_read_gradients(const halay_optimizer *optimizer);
bool feeds_want_statistics(const halay_optimizer *optimizer);

void feeds_clear(halay_optimizer *optimizer);
