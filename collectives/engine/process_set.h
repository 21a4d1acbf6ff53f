/* A process set as the engine sees it, and the rounds in which its members agree what to run.
 *
 *   quiet --news or mail--> in a round --some are ready--> ordering --> due --all have run--> quiet
 *
 * A member begins a round when it has something new to say, and answers one only while it waits for
 * something. One that waits for nothing need not: no name can be ready without it. One that stands
 * by also begins a round now and then, to learn that the others are still at work in other sets.
 *
 * Ready names run to the end, blocking. So that two sets that share ranks cannot wait for each
 * other, all ranks run sets in one order: in "ordering" each member proposes a stamp above any it
 * has seen, the greatest holds, and a rank runs its lowest stamp first (Skeen's algorithm). A
 * context with no subsets skips that. */
#ifndef HALAY_COLLECTIVES_ENGINE_PROCESS_SET_H
#define HALAY_COLLECTIVES_ENGINE_PROCESS_SET_H

#include "collectives/engine/op_table.h"
#include "collectives/ops/executor.h"

typedef enum negotiation_phase {
  PHASE_IDLE,
  PHASE_IN_ROUND,
  PHASE_ORDERING,
  PHASE_RUNNABLE,
  PHASE_CLOSED
} negotiation_phase;

struct halay_process_set {
  op_engine *engine;
  halay_context *context;
  uint32_t number; /* 0 for all ranks */
  int size, rank;
  int *members;
  communicator *comm; /* NULL if this rank is no member, and then so is all that follows */

  /* Under the engine's lock. */
  name_table pending;
  bool is_closing, has_joined;

  /* The driver's. */
  process_set *next_polled;
  bool is_polled; /* it is in the engine's list of those to poll */
  negotiation_phase phase;
  double phase_began, reported_at; /* on the engine's clock */
  member_state member_state, announced_state;
  handle_queue unannounced;
  size_t outstanding;
  uint64_t timestamp;
  round_exchange *round;
  op_table op_table;
  buffer run_queue; /* the operations of the ready names */
  size_t next_to_run;
  op_executors op_executors;
};

/* Local. Takes over `members`, and for a subset `set`. */
halay_status process_set_create(op_engine *engine, communicator *comm, int *members, int size,
                                process_set **result);
/* Collective. It is closed, or has had no round. Takes a team. */
void process_set_free(void *item);

/* Has the engine poll it, until it is idle again. */
void process_set_start_polling(process_set *self);
/* Whether the engine can stop polling it. */
bool process_set_is_idle(const process_set *self);

/* Takes the negotiation as far as it goes without waiting. A failure has broken the set. */
halay_status process_set_negotiate(process_set *self, bool *moved);
/* Once all its ready names have run. */
void process_set_end_round(process_set *self);

/* In agenda.c. Runs the next operation, with any that fuse with it, or grants a turn. */
halay_status process_set_run_next(process_set *self);

#endif
