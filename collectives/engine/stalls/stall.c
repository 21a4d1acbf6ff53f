#include "collectives/engine/stalls/stall.h"

#include "collectives/comm/wait_reports.h"

#include <math.h>

static const double check_seconds = 0.05;

static bool has_done_its_part(const halay_handle *handle, int rank) {
  const process_set *set = handle->process_set;
  if (rank == set->rank || set->op_table.member_states[rank] != MEMBER_ACTIVE) return true;
  return handle->entry && has_submitted(handle->entry, rank);
}

/* If a round is stuck, the missing ranks are those that have not answered it, since the other
 * ranks' submissions may only be held up behind it. Of the ranks that wait alike, only the lowest
 * warns. */
static void find_missing(const op_engine *self, const halay_handle *handle, stall *wait) {
  const process_set *set = handle->process_set;
  bool is_stuck = (set->phase == PHASE_IN_ROUND || set->phase == PHASE_ORDERING) &&
                  self->clock.waited - set->phase_began > wait->waited / 2;
  wait->should_warn = true;
  for (int rank = 0; rank < set->size; rank++) {
    bool is_missing = is_stuck ? round_awaits(set->round, rank) : !has_done_its_part(handle, rank);
    if (is_missing && wait->missing_count < MAX_RANKS_LISTED)
      wait->missing[wait->missing_count] = rank;
    wait->missing_count += is_missing;
    bool waits_alike = (set->op_table.member_states[rank] == MEMBER_ACTIVE) ==
                       (set->member_state == MEMBER_ACTIVE);
    wait->should_warn &= is_missing || !waits_alike || rank >= set->rank;
  }
  /* With relays, comm_report_stall warns only on ranks that wait directly for the straggler. */
  if (is_stuck && comm_is_relayed(set->comm)) wait->should_warn = true;
  if (wait->missing_count == 0) wait->missing[wait->missing_count++] = ANY_RANK;
}

static void send_wait_report(const op_engine *self, process_set *set) {
  if ((set->phase != PHASE_IN_ROUND && set->phase != PHASE_ORDERING) ||
      !comm_is_relayed(set->comm) ||
      self->clock.waited - fmax(set->phase_began, set->reported_at) <
          comm_wait_report_seconds(set->comm))
    return;
  set->reported_at = self->clock.waited;
  for (int rank = 0; rank < set->size; rank++) {
    if (!round_awaits(set->round, rank)) continue;
    comm_send_wait_report(set->comm, rank);
    return;
  }
}

/* Returns the oldest handle with a deadline, or else the exclusive call, or else NULL. */
static halay_handle *longest_wait(op_engine *self) {
  halay_handle *longest = NULL;
  /* The operations of a rank that is shutting down have no deadline, as the shutdown has none. */
  halay_handle *oldest = self->global_set->member_state == MEMBER_LEFT ? NULL : self->oldest;
  /* Tasks are left out, because the next exclusive call ends them in any case. */
  for (halay_handle *one = oldest; one; one = one->newer)
    if (one->specs[0].kind != OP_TASK && !one->is_speculative && !one->has_no_deadline &&
        (!longest || one->admitted < longest->admitted))
      longest = one;
  return !longest && self->call.process_set ? &self->call : longest;
}

halay_status engine_check_stalls(op_engine *self) {
  self->next_stall_check = self->clock.waited + check_seconds;
  TRY(comm_poll_faults(self->comm));
  /* Each check also polls one process set that may be idle. Until this rank answers that set's
   * round, the other members cannot learn that one of them has left. */
  engine_poll_process_set(
      self, self->process_sets.items[self->next_idle_poll++ % self->process_sets.count]);
  for (process_set *one = self->first_polled; one; one = one->next_polled)
    send_wait_report(self, one);
  /* A speculative operation's wait has not begun. */
  for (halay_handle *one = self->oldest; one; one = one->newer)
    if (one->is_speculative) one->admitted = self->clock.waited;
  halay_handle *longest = longest_wait(self);
  if (!longest) return HALAY_OK;
  if (longest->has_no_deadline) TRY(comm_poll_missed_deadlines(self->comm));
  char what[ERROR_TEXT_BYTES / 3];
  stall wait = {.what = what,
                .waited = self->clock.waited - longest->admitted,
                .warnings = &longest->warnings,
                .has_deadline = !longest->has_no_deadline};
  if (!comm_is_overdue(self->comm, &wait)) return HALAY_OK;

  describe_operation(longest->specs[0].kind, engine_name_of(self, longest), what, sizeof what);
  find_missing(self, longest, &wait);
  return comm_report_stall(longest->process_set->comm, &wait);
}
