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

typedef enum team_phase { QUIET, IN_ROUND, ORDERING, DUE, CLOSED } team_phase;

struct halay_process_set {
  engine *engine;
  halay_context *context;
  uint32_t number; /* 0 for all ranks */
  int size, rank;
  int *members;
  process_set *set; /* NULL if this rank is no member, and then so is all that follows */

  /* Under the engine's lock. */
  name_table pending;
  bool is_closing, has_joined;

  /* The driver's. */
  team *next_active;
  bool is_active; /* it is in the engine's list of those to poll */
  team_phase phase;
  double phase_began, blamed_at; /* on the engine's clock */
  presence presence, told_presence;
  handle_queue news;
  size_t outstanding;
  uint64_t stamp;
  mailbox *mail;
  ledger ledger;
  buffer agenda; /* the operations of the ready names */
  size_t next_on_agenda;
  fabrics fabrics;
};

/* Local. Takes over `members`, and for a subset `set`. */
halay_status team_create(engine *owner, process_set *set, int *members, int size, team **result);
/* Collective. It is closed, or has had no round. Takes a team. */
void team_free(void *item);

/* Has the engine poll it, until it is idle again. */
void team_activate(team *self);
/* Whether the engine can stop polling it. */
bool team_is_idle(const team *self);

/* Takes the negotiation as far as it goes without waiting. A failure has broken the set. */
halay_status team_negotiate(team *self, bool *moved);
/* Once all its ready names have run. */
void team_settle(team *self);

/* In agenda.c. Runs the next operation, with any that fuse with it, or grants a turn. */
halay_status team_run_next(team *self);

#endif
