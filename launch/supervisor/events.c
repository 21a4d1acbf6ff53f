#include "launch/supervisor/events.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/supervisor/mpi_start.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static void read_shell_stderr(attempt *self, job_host *host) {
  bool is_open = channel_read(&host->shell_stderr);
  for (message line; channel_next_message(&host->shell_stderr, &line);) {
    if (!*line.text) continue;
    if (self->job->opts.is_verbose || (host->state == HOST_READY && !self->has_failed))
      output_message(&self->job->output, "%s: %s", host->spec->name, line.text);
    if (host->state == HOST_CONNECTING)
      snprintf(host->last_shell_error, sizeof host->last_shell_error, "%s", line.text);
  }
  if (!is_open) channel_close(&host->shell_stderr);
}

/* A second request is ignored, since schedulers often signal both a process and its group. */
static void request_stop(attempt *self, int number) {
  if (attempt_is_stopping(self) || self->has_failed) return;
  self->stop_requested_at = self->seconds;
  output_message(&self->job->output, "stopping the job; the ranks get SIG%s, and %g s to exit",
                 number == SIGTERM ? "TERM" : "USR1", self->job->opts.grace_seconds);
  attempt_send_to_hosts(self, MSG_SIGNAL, number);
}

static void handle_rank_exit(attempt *self, const job_host *host, int rank, int status) {
  self->ended_ranks++;
  self->rank_states[rank].has_exited = true;
  self->rank_states[rank].exited_at = self->seconds;
  if (status == 0) return;
  if (self->job->opts.is_doctor && exit_code_of(status) == EXIT_FAILURE)
    attempt_fail(self, EXIT_FAILURE, "the check did not pass");
  char text[HOST_NAME_BYTES + 256];
  snprintf(text, sizeof text, "rank %d on %s %s", rank, host->spec->name, describe_exit(status));
  /* While the job is stopping, the other ranks keep their time to save. */
  if (attempt_is_stopping(self))
    output_message(&self->job->output, "%s", text);
  else
    attempt_fail(self, exit_code_of(status), "%s", text);
}

static void handle_rank_message(attempt *self, job_host *host, const message *msg) {
  if (!self->rank_states || msg->number < 0 || msg->number >= self->ranks) return;
  switch (msg->kind) {
  case MSG_RANK_STARTED:
    host->started_ranks++;
    self->started_ranks++;
    self->rank_states[msg->number].host = host;
    if (self->job->opts.is_verbose)
      output_message(&self->job->output, "rank %d is on %s, CPUs %s", msg->number, host->spec->name,
                     msg->text);
    break;
  case MSG_STDOUT:
  case MSG_STDERR: output_rank_line(&self->job->output, msg); break;
  case MSG_RANK_STARTS_MPI:
  case MSG_RANK_HAS_STARTED_MPI: mpi_start_note(self, msg); break;
  case MSG_RANK_EXITED:
    handle_rank_exit(self, host, msg->number, (int)strtol(msg->text, NULL, 10));
    break;
  default: break;
  }
}

static void handle_daemon_message(attempt *self, job_host *host, message *msg) {
  switch (msg->kind) {
  case MSG_HOST_READY:
    if (!job_host_mark_ready(host, &self->job->opts, msg->text))
      attempt_drop_host(self, host, halay_last_error());
    break;
  case MSG_HOST_ERROR: attempt_drop_host(self, host, msg->text); break;
  case MSG_MPI_DAEMON_EXITED: channel_close(&host->ssh_shim); break;
  case MSG_HOST_GOT_SIGTERM:
    if (!attempt_is_stopping(self) && !self->job->is_stop_requested)
      output_message(&self->job->output, "halayrun's daemon on %s got SIGTERM", host->spec->name);
    request_stop(self, SIGTERM);
    break;
  default: handle_rank_message(self, host, msg); break;
  }
}

static void read_host_daemon(attempt *self, job_host *host) {
  bool is_open = channel_read(&host->daemon);
  host->silent_seconds = 0;
  for (message msg; channel_next_message(&host->daemon, &msg);)
    handle_daemon_message(self, host, &msg);
  if (is_open || host->state == HOST_CLOSED) return;
  /* ssh closes its stdout a moment before it prints the reason on stderr. */
  for (int i = 0; i < 8 && host->state == HOST_CONNECTING && host->shell_stderr.read_fd >= 0; i++)
    if (poll(&(struct pollfd){host->shell_stderr.read_fd, POLLIN, 0}, 1, TICK_MS / 8) > 0)
      read_shell_stderr(self, host);
  attempt_drop_host(self, host,
                    *host->last_shell_error ? host->last_shell_error : "the connection was closed");
}

/* After a failure mpirun only reports how the job was ended, so its lines are then hidden. */
static void read_mpirun(attempt *self) {
  bool is_open = channel_read(&self->mpirun_output);
  for (message line; channel_next_message(&self->mpirun_output, &line);)
    if (line.text[strspn(line.text, "-")] && (!self->has_failed || self->job->opts.is_verbose))
      output_message(&self->job->output, "mpirun: %s", line.text);
  if (!is_open) channel_close(&self->mpirun_output);
}

/* Forwards an ssh shim's command to the first host that the request names. The words before the
 * host are options for ssh. Returns the host, or NULL. */
static job_host *start_mpi_daemon(attempt *self, char *request) {
  for (const char *word = NULL; (word = strsep(&request, " ")) && request;)
    for (job_host *host = self->hosts; host < self->hosts + self->host_count; host++)
      if (host->state == HOST_READY && strcasecmp(job_host_mpi_name(host), word) == 0) {
        channel_send(&host->daemon, MSG_START_MPI_DAEMON, 0, request);
        return host;
      }
  attempt_fail(self, EXIT_FAILURE, "mpirun wants to use a host that is not one of the job's");
  return NULL;
}

static void accept_ssh_shim(attempt *self) {
  channel ssh_shim = {.read_fd = local_socket_accept(self->ssh_shim_listener), .write_fd = -1};
  if (ssh_shim.read_fd < 0) return;
  message request;
  bool has_request = false;
  while (!has_request && poll(&(struct pollfd){ssh_shim.read_fd, POLLIN, 0}, 1, 5000) > 0 &&
         channel_read(&ssh_shim))
    has_request = channel_next_message(&ssh_shim, &request);
  job_host *target = has_request ? start_mpi_daemon(self, request.text) : NULL;
  channel_close(target ? &target->ssh_shim : &ssh_shim);
  if (target) target->ssh_shim = ssh_shim;
}

static void abort_job(attempt *self, int number) {
  self->job->is_stop_requested = true;
  self->job->output.may_drop_lines = true;
  attempt_fail(self, 128 + number, "ending the job on signal %d (%s)", number, strsignal(number));
}

static void handle_signals(attempt *self) {
  bool all_ranks_started = self->phase == PHASE_RUNNING && self->started_ranks >= self->ranks;
  for (int number = 0; (number = process_next_signal(self->job->signal_fd, NULL));) {
    bool is_graceful = number == SIGTERM || number == SIGUSR1;
    if (number == SIGUSR2 && all_ranks_started) attempt_send_to_hosts(self, MSG_SIGNAL, number);
    if (number == SIGUSR2 || number == SIGCHLD) continue;
    self->job->is_stop_requested = true;
    if (is_graceful && all_ranks_started && !self->has_failed)
      request_stop(self, number);
    else if (is_graceful && self->phase == PHASE_STOPPING)
      self->job->output.may_drop_lines = true;
    else
      abort_job(self, number);
  }
  if (self->job->output.is_pipe_closed) abort_job(self, SIGPIPE);
  int status = 0;
  while (process_reap(self->mpirun, &status)) {
    self->mpirun = 0;
    self->mpirun_status = status;
  }
}

/* While full output keeps the supervisor from reading, no host's silence counts as a timeout. */
static void update_timers(attempt *self, bool is_reading) {
  double seconds = unsuspended_lap(&self->watch);
  self->seconds += seconds;
  if (self->seconds - self->last_heartbeat_at >= 0.5) {
    attempt_send_to_hosts(self, MSG_HEARTBEAT, 0);
    self->last_heartbeat_at = self->seconds;
  }
  double limit = (double)self->job->opts.host_timeout_seconds;
  if (self->phase == PHASE_STOPPING) limit = fmin(limit, 3 * KILL_DELAY_SECONDS);
  for (job_host *host = self->hosts; host < self->hosts + self->host_count; host++) {
    if (host->state != HOST_READY || !is_reading || (host->silent_seconds += seconds) < limit)
      continue;
    char reason[64];
    snprintf(reason, sizeof reason, "silent for %g s (--host-timeout)", limit);
    attempt_drop_host(self, host, reason);
  }
}

void events_poll(attempt *self) {
  enum { SIGNALS, OWN_OUTPUT, MPIRUN, SSH_SHIMS, FIXED };
  enum { FROM_DAEMON, SHELL_STDERR, TO_DAEMON, PER_HOST };
  size_t count = FIXED + PER_HOST * self->host_count;
  struct pollfd *fds = allocate(count, sizeof *fds);
  fds[SIGNALS] = (struct pollfd){self->job->signal_fd, POLLIN, 0};
  fds[OWN_OUTPUT] = (struct pollfd){output_flush(&self->job->output), POLLOUT, 0};
  bool is_reading = !output_is_full(&self->job->output);
  fds[MPIRUN] = (struct pollfd){is_reading ? self->mpirun_output.read_fd : -1, POLLIN, 0};
  fds[SSH_SHIMS] = (struct pollfd){self->ssh_shim_listener, POLLIN, 0};
  for (size_t i = 0; i < self->host_count; i++) {
    job_host *host = &self->hosts[i];
    struct pollfd *host_fds = fds + FIXED + PER_HOST * i;
    channel_write(&host->daemon);
    host_fds[FROM_DAEMON] = (struct pollfd){is_reading ? host->daemon.read_fd : -1, POLLIN, 0};
    host_fds[SHELL_STDERR] =
        (struct pollfd){is_reading ? host->shell_stderr.read_fd : -1, POLLIN, 0};
    host_fds[TO_DAEMON] =
        (struct pollfd){host->daemon.outbox.length ? host->daemon.write_fd : -1, POLLOUT, 0};
  }
  poll(fds, count, TICK_MS);
  update_timers(self, is_reading);
  for (size_t i = 0; i < self->host_count; i++) {
    job_host *host = &self->hosts[i];
    const struct pollfd *host_fds = fds + FIXED + PER_HOST * i;
    if (host_fds[SHELL_STDERR].revents && host->state != HOST_CLOSED) read_shell_stderr(self, host);
    if (host_fds[FROM_DAEMON].revents && host->state != HOST_CLOSED) read_host_daemon(self, host);
  }
  if (fds[MPIRUN].revents) read_mpirun(self);
  if (fds[SSH_SHIMS].revents) accept_ssh_shim(self);
  handle_signals(self);
  if (self->phase == PHASE_RUNNING) mpi_start_check(self);
  free(fds);
}
