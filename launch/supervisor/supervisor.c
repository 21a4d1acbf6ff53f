#include "launch/supervisor/supervisor.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/common/session_dir.h"
#include "launch/mpirun/reaper.h"
#include "launch/mpirun/ssh_shim.h"
#include "launch/supervisor/events.h"
#include "launch/supervisor/mpi_start.h"
#include "launch/supervisor/placement.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* After a failure, the other ranks get this long to print their own errors. */
static const double drain_seconds = 0.3;
/* mpirun gets this long to exit after its last rank has exited. */
static const double mpirun_exit_seconds = 10;

static bool has_host_in_state(const attempt *self, host_state state) {
  for (size_t i = 0; i < self->host_count; i++)
    if (self->hosts[i].state == state) return true;
  return false;
}

static void show_command(attempt *self, const strlist *command) {
  if (!self->job->opts.is_verbose) return;
  char *text = strlist_shell_quote(command);
  output_message(&self->job->output, "running %s", text);
  free(text);
}

static void connect_hosts(attempt *self) {
  const options *opts = &self->job->opts;
  for (size_t i = 0; i < self->host_count; i++) {
    self->hosts[i].spec = &self->job->hosts.items[i];
    strlist command = {0};
    host_daemon_command(opts, self->hosts[i].spec, &command);
    show_command(self, &command);
    job_host_connect(&self->hosts[i], &command, opts, self->session_name);
    strlist_clear(&command);
  }
  while (!self->has_failed && has_host_in_state(self, HOST_CONNECTING) &&
         self->seconds < opts->start_timeout_seconds)
    events_poll(self);
  char reason[64];
  snprintf(reason, sizeof reason, "no answer within %g s (--start-timeout)",
           opts->start_timeout_seconds);
  for (size_t i = 0; i < self->host_count && !self->has_failed; i++)
    if (self->hosts[i].state == HOST_CONNECTING) attempt_drop_host(self, &self->hosts[i], reason);
  if (has_host_in_state(self, HOST_CLOSED) && !opts->min_ranks)
    attempt_fail(self, EXIT_FAILURE, "the job needs %s",
                 self->host_count > 1 ? "every host, unless --min-np is given" : "its host");
}

static void start_mpirun(attempt *self) {
  mpi_layout layout = {.session_name = self->session_name};
  strlist command = {0};
  describe_layout(self->hosts, self->host_count, &layout);
  STRLIST_ADD(&command, own_path(), AS_MPIRUN_REAPER, self->session_name);
  mpirun_command(&self->job->mpi, &self->job->opts, &layout, &command);
  show_command(self, &command);
  if (has_host_in_state(self, HOST_CLOSED))
    output_message(&self->job->output, "going on with %d rank(s) on %zu host(s)", layout.ranks,
                   layout.hosts.count);

  char socket_name[NAME_BYTES];
  self->ssh_shim_listener = local_socket_listen(socket_name);
  setenv(SUPERVISOR_SOCKET_ENV, socket_name, 1);
  for (const job_host *host = self->hosts; host < self->hosts + self->host_count; host++)
    if (host->is_local && host->ranks > 0) setenv(HOST_DAEMON_SOCKET_ENV, host->socket_name, 1);
  int child_end = -1;
  pipe_from_child(&self->mpirun_output.read_fd, &child_end);
  self->mpirun = process_start(command.items, isatty(STDIN_FILENO) ? -1 : STDIN_FILENO, child_end,
                               child_end, CHILD_DETACHED);
  close(child_end);
  unsetenv(SUPERVISOR_SOCKET_ENV);
  unsetenv(HOST_DAEMON_SOCKET_ENV);
  strlist_clear(&command);
  strlist_clear(&layout.hosts);
}

static void fail_start_timeout(attempt *self) {
  strlist late = {0};
  for (const job_host *host = self->hosts; host < self->hosts + self->host_count; host++)
    if (host->started_ranks < host->ranks) strlist_add(&late, "%s", host->spec->name);
  char *names = strlist_join(&late, ", ");
  attempt_fail(
      self, EXIT_FAILURE,
      "mpirun started no ranks on %s within %g s (--start-timeout); its daemons must be able "
      "to connect back to this host, so check firewalls and --network-interface",
      names, self->job->opts.start_timeout_seconds);
  free(names);
  strlist_clear(&late);
}

static void wait_for_ranks(attempt *self) {
  const options *opts = &self->job->opts;
  double start_deadline = self->seconds + opts->start_timeout_seconds;
  double end_deadline = INFINITY;
  while (!self->has_failed && self->mpirun && self->seconds < end_deadline) {
    events_poll(self);
    /* MSG_RANK_STARTED may be queued behind output that nobody reads, so the deadline moves. */
    if (output_is_full(&self->job->output))
      start_deadline = self->seconds + opts->start_timeout_seconds;
    if (self->started_ranks < self->ranks && self->seconds > start_deadline)
      fail_start_timeout(self);
    if (self->ended_ranks == self->ranks && attempt_is_stopping(self))
      attempt_fail(self, 128 + SIGTERM, "the job was stopped");
    if (self->ended_ranks == self->ranks)
      end_deadline = fmin(end_deadline, self->seconds + mpirun_exit_seconds);
    if (self->seconds > self->stop_requested_at + opts->grace_seconds) {
      self->job->output.may_drop_lines = true;
      attempt_fail(self, 128 + SIGTERM, "the ranks did not end within %g s (--grace-period)",
                   opts->grace_seconds);
    }
  }
  if (!self->has_failed && self->mpirun_status == 0 && self->started_ranks == self->ranks) return;
  for (end_deadline = self->seconds + drain_seconds; self->seconds < end_deadline;)
    events_poll(self);
  mpi_start_fail_if_rank_exited(self);
  if (self->mpirun_status != 0)
    attempt_fail(self, exit_code_of(self->mpirun_status), "mpirun %s",
                 describe_exit(self->mpirun_status));
  else if (self->started_ranks < self->ranks)
    attempt_fail(self, EXIT_FAILURE, "mpirun ended after starting %d of %d rank(s)",
                 self->started_ranks, self->ranks);
}

static void stop(attempt *self) {
  self->phase = PHASE_STOPPING;
  for (size_t i = 0; i < self->host_count; i++)
    if (self->hosts[i].state == HOST_CONNECTING) job_host_close(&self->hosts[i]);
  attempt_send_to_hosts(self, MSG_STOP, 0);
  while (has_host_in_state(self, HOST_READY)) events_poll(self);
  process_kill_descendants();
  session_dir_remove(self->session_name);
  channel_close(&self->mpirun_output);
  if (self->ssh_shim_listener >= 0) close(self->ssh_shim_listener);
  self->ssh_shim_listener = -1;
  while (output_flush(&self->job->output) >= 0) events_poll(self);
}

/* Returns halayrun's exit status, and sets `has_run` if the attempt started mpirun. */
static int run_attempt(job *parent, bool *has_run) {
  attempt self = {.job = parent,
                  .hosts = allocate(parent->hosts.count, sizeof(job_host)),
                  .host_count = parent->hosts.count,
                  .mpirun_output = {.read_fd = -1, .write_fd = -1},
                  .ssh_shim_listener = -1,
                  .watch = stopwatch_start(),
                  .stop_requested_at = INFINITY};
  make_unique_name(self.session_name);
  connect_hosts(&self);
  if (!self.has_failed) {
    self.ranks = place_ranks(self.hosts, self.host_count, &parent->opts);
    if (self.ranks == 0 || !output_open_files(&parent->output, self.ranks) ||
        !session_dir_create(self.session_name))
      attempt_fail(&self, EXIT_FAILURE, "%s", halay_last_error());
  }
  *has_run = !self.has_failed;
  if (*has_run) {
    self.phase = PHASE_RUNNING;
    self.rank_states = allocate((size_t)self.ranks, sizeof *self.rank_states);
    start_mpirun(&self);
    wait_for_ranks(&self);
  }
  stop(&self);
  free(self.rank_states);
  free(self.hosts);
  return self.exit_code;
}

/* Each host takes four file descriptors, and with --output-filename each rank takes two. */
static void raise_open_file_limit(void) {
  const rlim_t enough = 1 << 16;
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= enough) return;
  limit.rlim_cur = limit.rlim_max < enough ? limit.rlim_max : enough;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int supervisor_run(job *self) {
  raise_open_file_limit();
  self->signal_fd = process_become_subreaper();
  for (int restarts = 0;;) {
    char count[16];
    snprintf(count, sizeof count, "%d", restarts);
    setenv("HALAYRUN_RESTART_COUNT", count, 1);
    bool has_run = false;
    int exit_code = run_attempt(self, &has_run);
    if (exit_code == 0 && self->output.write_errno) {
      fprintf(stderr, "halayrun: the job's output was lost: %s\n",
              strerror(self->output.write_errno));
      return EXIT_FAILURE;
    }
    if (exit_code == 0 || !has_run || self->is_stop_requested ||
        restarts == self->opts.max_restarts)
      return exit_code;
    output_message(&self->output, "restart %d of %d", ++restarts, (int)self->opts.max_restarts);
  }
}
