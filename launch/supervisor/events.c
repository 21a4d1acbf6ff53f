#include "launch/supervisor/events.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/supervisor/elastic/membership.h"
#include "launch/supervisor/elastic/restarts.h"
#include "launch/supervisor/elastic/snapshots.h"
#include "launch/supervisor/mpi_start.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

static void read_shell_stderr(attempt *self, job_host *host) {
  bool is_open = channel_read(&host->shell_stderr);
  for (message line; channel_next_message(&host->shell_stderr, &line);) {
    if (!*line.text) continue;
    if (self->job->opts.is_verbose || (host->state == HOST_READY && !self->has_failed))
      output_message(&self->job->output, "%s: %s", host->spec.name, line.text);
    if (host->state == HOST_CONNECTING)
      snprintf(host->last_shell_error, sizeof host->last_shell_error, "%s", line.text);
  }
  if (!is_open) channel_close(&host->shell_stderr);
}

static void handle_rank_exit(attempt *self, job_host *host, int rank, int status) {
  self->ended_ranks++;
  self->rank_states[rank].has_exited = true;
  self->rank_states[rank].exited_at = self->job->seconds;
  if (status == 0 || (self->has_failed && !self->is_reported)) return;
  if (!self->has_failed) self->failed_host = host;
  if (self->job->opts.is_doctor && exit_code_of(status) == EXIT_FAILURE)
    attempt_fail(self, EXIT_FAILURE, "the check did not pass");
  char text[HOST_NAME_BYTES + 256];
  snprintf(text, sizeof text, "rank %d on %s %s", rank, host->spec.name, describe_exit(status));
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
      output_message(&self->job->output, "rank %d is on %s, CPUs %s", msg->number, host->spec.name,
                     msg->text);
    break;
  case MSG_STDOUT:
  case MSG_STDERR: output_rank_line(&self->job->output, msg); break;
  case MSG_RANK_STARTS_MPI:
  case MSG_RANK_HAS_STARTED_MPI: mpi_start_note(self, msg); break;
  case MSG_RANK_EXITED:
    handle_rank_exit(self, host, msg->number, (int)strtol(msg->text, NULL, 10));
    break;
  case MSG_RANK_IS_STOPPED:
    if (self->job->opts.is_elastic)
      attempt_fail(self, 128 + SIGKILL, "rank %d on %s has been stopped for %d s (--host-timeout)",
                   msg->number, host->spec.name, (int)self->job->opts.host_timeout_seconds);
    break;
  case MSG_RANKS_BEGIN_TRAINING: restarts_note_training(self, msg->text); break;
  case MSG_RANKS_AWAIT_RESTART: restarts_note_waiting_ranks(self); break;
  default: break;
  }
}

/* An elastic job takes SIGTERM as notice that the host is about to go away. */
static void handle_host_sigterm(attempt *self, job_host *host) {
  job *parent = self->job;
  if (parent->opts.is_elastic) {
    host->is_leaving = true;
    host->usable_at = parent->seconds + parent->opts.grace_seconds;
    if (host->ranks == 0) return;
  } else if (!attempt_is_stopping(self) && !parent->is_stop_requested) {
    output_message(&parent->output, "halayrun's daemon on %s got SIGTERM", host->spec.name);
  }
  if (self->phase == PHASE_RUNNING) attempt_request_stop(self, SIGTERM);
}

static void handle_daemon_message(attempt *self, job_host *host, message *msg) {
  switch (msg->kind) {
  case MSG_HOST_READY:
    if (!job_host_mark_ready(host, &self->job->opts, msg->text))
      attempt_drop_host(self, host, halay_last_error());
    break;
  case MSG_HOST_ERROR: attempt_drop_host(self, host, msg->text); break;
  case MSG_MPI_DAEMON_EXITED: channel_close(&host->ssh_shim); break;
  case MSG_HOST_GOT_SIGTERM: handle_host_sigterm(self, host); break;
  case MSG_ATTEMPT_ENDED: host->is_ending_attempt = false; break;
  case MSG_SNAPSHOT_IS_WRITTEN:
    if (self->phase != PHASE_RUNNING) break;
    restarts_note_training(self, NULL);
    snapshots_note_written(self->job, msg->text);
    break;
  case MSG_PART_COPIED:
  case MSG_COPY_FAILED: snapshots_note_copy(self, host, msg); break;
  case MSG_SAVE_ENDED:
    if (*msg->text) output_message(&self->job->output, "%s: %s", host->spec.name, msg->text);
    self->job->is_snapshot_saved = msg->number;
    self->job->is_saving_snapshot = false;
    break;
  default: handle_rank_message(self, host, msg); break;
  }
}

static void read_host_daemon(attempt *self, job_host *host) {
  bool is_open = channel_read(&host->daemon);
  for (message msg; channel_next_message(&host->daemon, &msg);)
    handle_daemon_message(self, host, &msg);
  if (host->state == HOST_READY) host->silent_seconds = 0;
  if (is_open || host->state == HOST_CLOSED) return;
  /* ssh closes its stdout a moment before it prints the reason on stderr. */
  for (int i = 0; i < 8 && host->state == HOST_CONNECTING && host->shell_stderr.read_fd >= 0; i++)
    if (poll(&(struct pollfd){host->shell_stderr.read_fd, POLLIN, 0}, 1, TICK_MS / 8) > 0)
      read_shell_stderr(self, host);
  attempt_drop_host(self, host,
                    *host->last_shell_error ? host->last_shell_error : "the connection was closed");
}

/* After a failure mpirun only reports how the job was ended, so its lines are then hidden. So are
 * its reports of lost peers, in a job that goes on from snapshots. */
static void read_mpirun(attempt *self) {
  bool is_open = channel_read(&self->mpirun_output);
  bool is_hidden = self->has_failed || self->has_begun_training;
  for (message line; channel_next_message(&self->mpirun_output, &line);) {
    if (line.kind == MSG_MPIRUN_EXITED) {
      self->is_mpirun_running = false;
      self->mpirun_status = line.number;
    } else if (line.text[strspn(line.text, "-")] && (!is_hidden || self->job->opts.is_verbose)) {
      output_message(&self->job->output, "mpirun: %s", line.text);
    }
  }
  if (!is_open) channel_close(&self->mpirun_output);
}

/* Forwards an ssh shim's command to the first host that the request names. The words before the
 * host are options for ssh. Returns the host, or NULL. */
static job_host *start_mpi_daemon(attempt *self, char *request) {
  for (const char *word = NULL; (word = strsep(&request, " ")) && request;)
    FOR_EACH_HOST (host, self->job)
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
  self->job->has_had_sigint |= number == SIGINT;
  self->job->output.may_drop_lines = true;
  attempt_fail(self, 128 + number, "ending the job on signal %d (%s)", number, strsignal(number));
}

static void handle_signals(attempt *self) {
  bool all_ranks_started = self->phase == PHASE_RUNNING && self->started_ranks >= self->ranks;
  for (int number = 0; (number = process_next_signal(self->job->signal_fd, NULL));) {
    bool is_graceful = number == SIGTERM || number == SIGUSR1;
    if (number == SIGUSR2 && all_ranks_started) attempt_send_to_hosts(self, MSG_SIGNAL, number, "");
    if (number == SIGUSR2 || number == SIGCHLD) continue;
    self->job->is_stop_requested = true;
    if (is_graceful && all_ranks_started && !self->has_failed)
      attempt_request_stop(self, number);
    else if (is_graceful && self->phase == PHASE_STOPPING)
      self->job->output.may_drop_lines = true;
    else
      abort_job(self, number);
  }
  if (self->job->output.is_pipe_closed) abort_job(self, SIGPIPE);
}

static void reap_children(attempt *self) {
  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    FOR_EACH_HOST (host, self->job) {
      if (host->shell == child) host->shell = 0;
    }
    if (child == self->job->discovery.script) membership_end_discovery(self->job, status);
    if (child != self->reaper) continue;
    if (self->is_mpirun_running) self->mpirun_status = status;
    self->is_mpirun_running = false;
    self->reaper = 0;
  }
}

/* While full output keeps the supervisor from reading, no host's silence counts as a timeout. */
static void update_timers(attempt *self, bool is_reading) {
  double seconds = unsuspended_lap(&self->job->watch);
  self->job->seconds += seconds;
  if (self->job->seconds - self->job->last_heartbeat_at >= 0.5) {
    attempt_send_to_hosts(self, MSG_HEARTBEAT, 0, "");
    self->job->last_heartbeat_at = self->job->seconds;
  }
  const options *opts = &self->job->opts;
  double limit = (double)opts->host_timeout_seconds;
  if (self->is_final) limit = fmin(limit, 3 * KILL_DELAY_SECONDS);
  FOR_EACH_HOST (host, self->job) {
    if (host->state == HOST_CLOSED || !is_reading) continue;
    bool is_connecting = host->state == HOST_CONNECTING;
    double own_limit = is_connecting ? opts->start_timeout_seconds : limit;
    if ((host->silent_seconds += seconds) < own_limit) continue;
    char reason[64];
    snprintf(reason, sizeof reason,
             is_connecting ? "no answer within %g s (--start-timeout)"
                           : "silent for %g s (--host-timeout)",
             own_limit);
    attempt_drop_host(self, host, reason);
  }
}

void events_poll(attempt *self) {
  enum { SIGNALS, OWN_OUTPUT, MPIRUN, SSH_SHIMS, FIXED };
  enum { FROM_DAEMON, SHELL_STDERR, TO_DAEMON, PER_HOST };
  size_t count = FIXED + PER_HOST * self->job->host_count;
  struct pollfd *fds = allocate(count, sizeof *fds);
  fds[SIGNALS] = (struct pollfd){self->job->signal_fd, POLLIN, 0};
  fds[OWN_OUTPUT] = (struct pollfd){output_flush(&self->job->output), POLLOUT, 0};
  bool is_reading = !output_is_full(&self->job->output);
  fds[MPIRUN] = (struct pollfd){is_reading ? self->mpirun_output.read_fd : -1, POLLIN, 0};
  fds[SSH_SHIMS] = (struct pollfd){self->ssh_shim_listener, POLLIN, 0};
  for (size_t i = 0; i < self->job->host_count; i++) {
    job_host *host = &self->job->hosts[i];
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
  for (size_t i = 0; i < self->job->host_count; i++) {
    job_host *host = &self->job->hosts[i];
    const struct pollfd *host_fds = fds + FIXED + PER_HOST * i;
    if (host_fds[SHELL_STDERR].revents && host->state != HOST_CLOSED) read_shell_stderr(self, host);
    if (host_fds[FROM_DAEMON].revents && host->state != HOST_CLOSED) read_host_daemon(self, host);
  }
  if (fds[MPIRUN].revents) read_mpirun(self);
  if (fds[SSH_SHIMS].revents) accept_ssh_shim(self);
  handle_signals(self);
  reap_children(self);
  free(fds);
  if (self->phase != PHASE_STOPPING) membership_follow(self);
  if (self->phase != PHASE_RUNNING) return;
  mpi_start_check(self);
  snapshots_copy_to_buddies(self);
}
