/* The members of a process set agree in rounds (round.h) which operations to run:
 *
 *   idle -> in a round -> ordering, if an operation is ready -> runnable -> idle
 *
 * A member begins a round when it has new operations or a new state to announce. It answers another
 * member's round only while it waits for something. An idle rank may leave a round unanswered,
 * because no operation can run until that rank has submitted it too. A member that has joined or
 * left also begins a round now and then, to learn that the others are still at work in other
 * process sets.
 *
 * Operations block while they run, so two process sets that share ranks could deadlock. All ranks
 * therefore run the sets in one order (Skeen's algorithm). Each member proposes a timestamp above
 * any that it has seen, the greatest proposal holds, and a rank runs the set with the lowest
 * timestamp first. A context with only the global process set skips this ordering.
 *
 * Every function here needs the progress lock. */
#pragma once

#include "collectives/engine/engine.h"

/* Advances each polled process set as far as it goes without waiting. A failure has broken the
 * communicator. */
halay_status engine_negotiate(op_engine *self, bool *moved);
/* The process set with the lowest timestamp, or NULL unless that timestamp is final. */
process_set *engine_next_runnable(const op_engine *self);
/* Call this once all the operations that a round made ready have run. */
void process_set_end_round(process_set *self);

/* Call this before work that blocks, so that the thread's waits keep the other process sets
 * negotiating. Returns the waiter that the caller must put back in this_thread() afterwards. */
waiter engine_begin_blocking(op_engine *self, const char *what);
