/* What an optimizer puts on outfeeds. A step's records get their room before the header, so that a
 * full queue fails it on all ranks with nothing changed. */
#ifndef HALAY_RUNTIME_OUTFEED_FEEDS_H
#define HALAY_RUNTIME_OUTFEED_FEEDS_H

#include "runtime/optimizer.h"

halay_status feeds_record_micro_batch(halay_optimizer *optimizer);

halay_status feeds_begin_step(halay_optimizer *optimizer);
/* Collective, if the step measures. */
halay_status feeds_end_step(halay_optimizer *optimizer, bool has_updated);
void feeds_abandon_step(halay_optimizer *optimizer);

/* Of the next step, and of the one that has begun. */
bool feeds_read_gradients(const halay_optimizer *optimizer);
bool feeds_want_statistics(const halay_optimizer *optimizer);

void feeds_clear(halay_optimizer *optimizer);

#endif
