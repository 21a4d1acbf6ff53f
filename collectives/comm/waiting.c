#include "collectives/comm/waiting.h"

#include "collectives/comm/wait_reports.h"
#include "core/util.h"

#include <inttypes.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

static const double spin_seconds = 100e-6;
static const double yield_seconds = 5e-3;
static const double shortest_nap_seconds = 50e-6;
static const double longest_nap_seconds = 1e-3;
static const double seconds_between_cancel_checks = 0.05;
/* A longer gap between ticks means that this process was suspended, and probably the whole job. */
static const double longest_tick_seconds = 0.25;

waiter *this_thread(void) {
  static _Thread_local waiter own = {.call = "a call"};
  return &own;
}

double wait_clock_tick(wait_clock *clock) {
  double now = now_seconds();
  if (clock->last_tick > 0) clock->waited += fmin(now - clock->last_tick, longest_tick_seconds);
  clock->last_tick = now;
  return clock->waited;
}

static halay_status check_for_cancel(communicator *comm) {
  const settings *chosen = comm->settings;
  waiter *self = this_thread();
  if (!chosen->should_cancel || self->is_background ||
      now_seconds() - self->cancel_checked_at < seconds_between_cancel_checks)
    return HALAY_OK;
  self->cancel_checked_at = now_seconds();
  if (!chosen->should_cancel(chosen->cancel_user)) return HALAY_OK;
  return comm_break_all(comm, FAIL(HALAY_ERROR_CANCELLED, "the program cancelled a wait"));
}

halay_status comm_back_off(communicator *comm, double waited) {
  if (comm_is_broken(comm)) return comm_repeat_fault(comm);
  if (waited < yield_seconds && this_thread()->is_background) {
    /* Every wake-up takes time from the program, so the naps grow while the network is slow. */
    nap(fmin(shortest_nap_seconds + 2 * waited, longest_nap_seconds / 2));
  } else if (waited < spin_seconds && !comm->topology.is_oversubscribed) {
    cpu_relax();
  } else if (waited < yield_seconds) {
    sched_yield();
  } else {
    TRY(comm_poll_faults(comm));
    if (this_thread()->has_no_deadline) TRY(comm_poll_missed_deadlines(comm));
    TRY(check_for_cancel(comm));
    /* Naps grow with the wait, so oversleeping adds about 1% to it. */
    nap(fmin(waited / 100, longest_nap_seconds));
  }
  return HALAY_OK;
}

#define APPEND(text, ...) snprintf((text) + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__)

static bool has_missed_deadline(const communicator *comm, const stall *wait) {
  return wait->has_deadline && wait->waited > comm->settings->timeouts.timeout_seconds;
}

bool comm_is_overdue(const communicator *comm, const stall *wait) {
  return has_missed_deadline(comm, wait) ||
         wait->waited > comm->settings->timeouts.warning_seconds * (*wait->warnings + 1);
}

halay_status comm_report_stall(communicator *comm, const stall *wait) {
  const settings *chosen = comm->settings;
  bool is_final = has_missed_deadline(comm, wait);
  double seconds = is_final ? chosen->timeouts.timeout_seconds
                            : chosen->timeouts.warning_seconds * ++*wait->warnings;
  char text[ERROR_TEXT_BYTES / 2] = "";
  int rank = wait->missing[0];
  bool is_awaited_directly = true;
  if (rank >= 0) {
    rank = comm_find_straggler(comm, rank);
    is_awaited_directly = rank == comm_global_rank(comm, wait->missing[0]);
  }
  communicator *global = comm->global;
  APPEND(text, "%s has waited %g s for ", wait->what, seconds);
  if (rank == OWN_GPU)
    APPEND(text, "the GPU of rank %d, which may await another rank", global->topology.rank);
  if (rank == OWN_DISK) APPEND(text, "the disk of rank %d", global->topology.rank);
  if (rank == OWN_SNAPSHOT) APPEND(text, "the copies of the previous snapshot");
  if (rank == ANY_RANK) APPEND(text, "the other ranks");
  if (rank >= 0) APPEND(text, "rank %d", rank);
  /* Nothing more is known of a rank while MPI is starting. */
  if (rank >= 0 && global->host_names) {
    const char *host = comm_host_name(global, rank);
    const last_seen_op *last = comm_last_seen_op(global, rank);
    if (*host) APPEND(text, " on %s", host);
    if (last->name[0]) APPEND(text, ", whose last operation was '%s'", last->name);
    if (last->name[0] && last->step > 0) APPEND(text, " in step %" PRId64, last->step);
  }
  for (int i = 1; i < wait->missing_count && i < MAX_RANKS_LISTED; i++)
    APPEND(text, "%s %d", i > 1 ? "," : ", and for rank(s)",
           comm_global_rank(comm, wait->missing[i]));
  if (wait->missing_count > MAX_RANKS_LISTED)
    APPEND(text, " and %d more", wait->missing_count - MAX_RANKS_LISTED);
  if (is_final)
    return comm_break_at_deadline(
        comm, FAIL(HALAY_ERROR_TIMEOUT,
                   "%s; the limit is timeout_seconds, or else HALAY_TIMEOUT_SECONDS", text));
  if (wait->should_warn && is_awaited_directly)
    log_write(&chosen->log, HALAY_LOG_WARNING, "%s", text);
  return HALAY_OK;
}

halay_status comm_idle(communicator *comm, wait_clock *clock, int rank) {
  const waiter *self = this_thread();
  double waited = wait_clock_tick(clock);
  bool has_deadline = !self->has_no_deadline || rank == OWN_GPU;
  stall wait = {self->call, waited, &clock->warnings, {rank}, 1, true, has_deadline};
  if (comm_is_overdue(comm, &wait)) TRY(comm_report_stall(comm, &wait));
  if (rank >= 0 && comm_has_chained_waits(comm) &&
      waited - clock->reported_at > comm_wait_report_seconds(comm)) {
    clock->reported_at = waited;
    comm_send_wait_report(comm, rank);
  }
  if (self->while_waiting) self->while_waiting(self->argument);
  return comm_back_off(comm, waited);
}
