/* Finds the operation that has waited longest, and whom it waits for. */
#include "collectives/engine/engine.h"

#include <math.h>
#include <stdlib.h>

static const double check_seconds = 0.05;

static bool has_done_its_part(const halay_handle *handle, int rank) {
  const team *which = handle->team;
  if (rank == which->rank || which->ledger.presences[rank] != PRESENT) return true;
  return handle->entry && has_submitted(handle->entry, rank);
}

/* A round that has stood still shows who is not answering, and those are to blame: the others'
 * submissions may be stuck behind it. */
static int find_missing(const engine *self, const halay_handle *handle, int *missing,
                        bool *is_spokesman) {
  const team *which = handle->team;
  double waited = self->clock.waited - handle->admitted;
  bool is_stuck = (which->phase == IN_ROUND || which->phase == ORDERING) &&
                  self->clock.waited - which->phase_began > waited / 2;
  int count = 0;
  *is_spokesman = true;
  for (int rank = 0; rank < which->size; rank++) {
    bool is_missing =
        is_stuck ? mailbox_awaits(which->mail, rank) : !has_done_its_part(handle, rank);
    if (is_missing) missing[count++] = rank;
    bool waits_alike = (which->ledger.presences[rank] == PRESENT) == (which->presence == PRESENT);
    *is_spokesman &= is_missing || !waits_alike || rank >= which->rank;
  }
  /* Only those that wait for the missing rank itself will speak. */
  if (is_stuck && set_is_relayed(which->set)) *is_spokesman = true;
  if (count == 0) missing[count++] = ANY_RANK;
  return count;
}

static void pass_blame(const engine *self, team *which) {
  if ((which->phase != IN_ROUND && which->phase != ORDERING) || !set_is_relayed(which->set) ||
      self->clock.waited - fmax(which->phase_began, which->blamed_at) <
          set_blame_seconds(which->set))
    return;
  which->blamed_at = self->clock.waited;
  for (int rank = 0; rank < which->size; rank++) {
    if (!mailbox_awaits(which->mail, rank)) continue;
    set_pass_blame(which->set, rank);
    return;
  }
}

/* The longest wait that has a deadline, or else the call. NULL if there is neither. */
static halay_handle *longest_wait(engine *self) {
  halay_handle *longest = NULL;
  /* The operations of a rank that is shutting down wait for as long as the shutdown does. */
  halay_handle *oldest = self->everyone->presence == LEFT ? NULL : self->oldest;
  /* Tasks end with the next call in any case. */
  for (halay_handle *one = oldest; one; one = one->newer)
    if (one->specs[0].kind != OP_TASK && !one->has_no_deadline &&
        (!longest || one->admitted < longest->admitted))
      longest = one;
  return !longest && self->call.team ? &self->call : longest;
}

halay_status engine_check_stalls(engine *self) {
  self->next_stall_check = self->clock.waited + check_seconds;
  TRY(set_listen_for_faults(self->set));
  /* Idle teams take turns to be polled once. Until this rank answers a team's round, its other
   * members cannot learn that one of them has left. */
  team_activate(self->teams.items[self->next_idle_poll++ % self->teams.count]);
  for (team *one = self->first_active; one; one = one->next_active) pass_blame(self, one);
  halay_handle *longest = longest_wait(self);
  if (!longest) return HALAY_OK;
  if (longest->has_no_deadline) TRY(set_listen_for_missed_deadlines(self->set));
  char what[ERROR_TEXT_BYTES / 3];
  stall wait = {.what = what,
                .waited = self->clock.waited - longest->admitted,
                .warnings = &longest->warnings,
                .missing = (int[]){ANY_RANK},
                .missing_count = 1,
                .is_spokesman = true,
                .has_deadline = !longest->has_no_deadline};
  if (!set_is_overdue(self->set, &wait)) return HALAY_OK;

  describe_operation(longest->specs[0].kind,
                     longest == &self->call ? self->call_name : longest->key.name, what,
                     sizeof what);
  int *missing = malloc((size_t)longest->team->size * sizeof *missing);
  if (missing) {
    wait.missing_count = find_missing(self, longest, missing, &wait.is_spokesman);
    wait.missing = missing;
  }
  halay_status status = set_report_stall(longest->team->set, &wait);
  free(missing);
  return status;
}
