#include "launch/supervisor/attempt.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

attempt attempt_new(job *parent) {
  return (attempt){.job = parent,
                   .mpirun_output = {.read_fd = -1, .write_fd = -1},
                   .ssh_shim_listener = -1,
                   .stop_requested_at = INFINITY,
                   .withdrawn_at = INFINITY};
}

void attempt_fail(attempt *self, int exit_code, const char *format, ...) {
  if (self->has_failed) return;
  self->has_failed = true;
  self->exit_code = exit_code;
  self->failed_at = self->job->seconds;
  va_list values;
  va_start(values, format);
  vsnprintf(self->reason, sizeof self->reason, format, values);
  va_end(values);
  self->is_reported = !self->job->snapshots.are_taken;
  if (self->is_reported) output_message(&self->job->output, "%s", self->reason);
}

void attempt_end_as_planned(attempt *self) {
  self->is_planned |= !self->has_failed;
  attempt_fail(self, 128 + SIGTERM, "%s",
               *self->planned_change ? self->planned_change : "a rank got SIGTERM or SIGUSR1");
}

/* A second request is ignored, since schedulers often signal both a process and its group. */
void attempt_request_stop(attempt *self, int number) {
  if (attempt_is_stopping(self) || self->has_failed) return;
  job *parent = self->job;
  self->stop_requested_at = parent->seconds;
  if (parent->is_stop_requested || !parent->snapshots.are_taken)
    output_message(&parent->output, "stopping the job; the ranks get SIG%s, and %g s to exit",
                   number == SIGTERM ? "TERM" : "USR1", parent->opts.grace_seconds);
  attempt_send_to_hosts(self, MSG_SIGNAL, number, "");
}

void attempt_send_to_hosts(attempt *self, message_kind kind, int number, const char *text) {
  FOR_EACH_HOST (host, self->job) {
    if (host->state == HOST_READY || (host->state == HOST_CONNECTING && kind == MSG_HEARTBEAT))
      channel_send(&host->daemon, kind, number, text);
  }
}

void attempt_drop_host(attempt *self, job_host *host, const char *reason) {
  job *parent = self->job;
  const char *name = host->spec.name;
  bool has_ranks = host->state == HOST_READY && host->ranks > 0;
  size_t length = strlen(self->reason);
  self->has_lost_host |= has_ranks;
  if (self->phase == PHASE_RUNNING && has_ranks && !self->has_failed)
    attempt_fail(self, EXIT_FAILURE, "lost %s: %s", name, reason);
  else if (self->has_failed && has_ranks && !self->is_reported && !parent->is_stop_requested)
    snprintf(self->reason + length, sizeof self->reason - length, ", and lost %s: %s", name,
             reason);
  else if (self->phase == PHASE_CONNECTING || (parent->opts.is_elastic && !self->is_final))
    output_message(&parent->output, "cannot use %s: %s", name, reason);
  /* ssh would wait for a dead host for a long time. */
  if (host->shell && !host_is_local(&host->spec)) kill(host->shell, SIGKILL);
  host->ranks = 0;
  parent->snapshots.failing_since = INFINITY;
  job_host_close(host);
  job_host_cool_down(host, &parent->opts, parent->seconds);
}
