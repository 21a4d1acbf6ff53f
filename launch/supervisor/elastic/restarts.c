#include "launch/supervisor/elastic/restarts.h"

#include "launch/supervisor/placement.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* An elastic job ends after this many failures of its program with no new snapshot in between.
 * SIGKILL and the loss of a host usually come from outside, so they get more tries. Their limit
 * catches a step that always runs out of memory. */
enum { MAX_FAILURES_IN_A_ROW = 3, MAX_KILLS_IN_A_ROW = 10 };

void restarts_report(job *self, const char *outcome) {
  if (*self->change || outcome)
    output_message(&self->output, "%s%s%s", self->change, *self->change && outcome ? "; " : "",
                   outcome ? outcome : "");
  *self->change = '\0';
}

void restarts_note_training(attempt *self, const char *step) {
  job *parent = self->job;
  parent->snapshots.are_taken = self->has_begun_training = true;
  if (!*parent->change) return;
  int hosts = 0;
  FOR_EACH_HOST (host, parent) hosts += host->ranks > 0;
  char *outcome = format_string("going on%s%s with %d rank(s) on %d host(s), after %.1f s",
                                step ? " from step " : "", step ? step : "", self->ranks, hosts,
                                parent->seconds - parent->changed_at);
  restarts_report(parent, outcome);
  free(outcome);
}

void restarts_note_waiting_ranks(attempt *self) {
  const job *parent = self->job;
  bool is_last = !parent->opts.is_elastic && parent->restarts == parent->opts.max_restarts;
  if (parent->is_stop_requested || is_last)
    attempt_send_to_hosts(self, MSG_RANKS_MAY_GO_ON, 0, "");
  else
    attempt_end_as_planned(self);
}

/* A host whose ranks have failed twice in a row may have a bad GPU, so the next attempt leaves it
 * out if the others suffice. It stays connected until then, since it has parts of the snapshot. */
static void suspect_host(attempt *ended) {
  job *parent = ended->job;
  job_host *host = ended->failed_host;
  bool is_repeat = host && host == parent->last_failed_host && parent->failures_in_a_row > 1;
  parent->last_failed_host = host;
  if (!is_repeat) return;
  int other_slots = -usable_slots(host);
  FOR_EACH_HOST (one, parent) other_slots += usable_slots(one);
  if (other_slots < parent->opts.min_ranks) return;
  job_host_cool_down(host, &parent->opts, parent->seconds);
  host->is_leaving = true;
}

/* Returns why an elastic job ends, or NULL. The caller frees the text. */
static char *reason_to_give_up(attempt *ended) {
  job *parent = ended->job;
  if (parent->restarts == parent->opts.max_restarts)
    return format_string("the job has had its %d restart(s) (--reset-limit)", parent->restarts);
  /* A program that takes no snapshots cannot show its progress between lost hosts. */
  if (ended->is_planned || (ended->has_lost_host && !parent->snapshots.are_taken)) return NULL;
  bool was_killed = ended->exit_code == 128 + SIGKILL || ended->has_lost_host;
  if (*parent->snapshots.loss && !was_killed && !ended->has_begun_training)
    return format_string("the program could not go on without the snapshot");
  int failures = was_killed ? ++parent->kills_in_a_row : ++parent->failures_in_a_row;
  if (failures >= (was_killed ? MAX_KILLS_IN_A_ROW : MAX_FAILURES_IN_A_ROW))
    return format_string("the program has failed %d times with no progress, so the job ends",
                         failures);
  if (!was_killed) suspect_host(ended);
  return NULL;
}

bool restarts_decide(attempt *ended) {
  job *parent = ended->job;
  restarts_report(parent, NULL);
  if (!ended->is_reported) memcpy(parent->change, ended->reason, sizeof parent->change);
  parent->changed_at = ended->failed_at;
  bool may_go_on = ended->exit_code != 0 && !ended->is_final && !parent->is_stop_requested;
  char *limit = may_go_on && parent->opts.is_elastic ? reason_to_give_up(ended) : NULL;
  if (!may_go_on || limit || parent->restarts == parent->opts.max_restarts) {
    restarts_report(parent, limit);
    free(limit);
    return false;
  }
  parent->restarts++;
  if (*parent->change) return true;
  if (parent->opts.is_elastic)
    output_message(&parent->output, "restart %d, with no snapshot to go on from", parent->restarts);
  else
    output_message(&parent->output, "restart %d of %d", parent->restarts,
                   (int)parent->opts.max_restarts);
  return true;
}
