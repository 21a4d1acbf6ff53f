#include "launch/supervisor/supervisor.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/common/session_dir.h"
#include "launch/mpirun/reaper.h"
#include "launch/mpirun/ssh_shim.h"
#include "launch/supervisor/elastic/membership.h"
#include "launch/supervisor/elastic/restarts.h"
#include "launch/supervisor/elastic/snapshots.h"
#include "launch/supervisor/events.h"
#include "launch/supervisor/final_save.h"
#include "launch/supervisor/mpi_start.h"
#include "launch/supervisor/placement.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* After a failure, the other ranks get this long to print their own errors. */
static const double drain_seconds = 0.3;
/* mpirun gets this long to exit after its last rank has exited. */
static const double mpirun_exit_seconds = 10;

static bool has_host_in_state(const attempt *self, host_state state) {
  for (size_t i = 0; i < self->job->host_count; i++)
    if (self->job->hosts[i].state == state) return true;
  return false;
}

/* Returns once the ranks are placed and their hosts have the snapshot, or the attempt has failed. A
 * restart of an elastic job does not wait for hosts to answer, since it can add them later. */
static void place_attempt(attempt *self) {
  job *parent = self->job;
  const options *opts = &parent->opts;
  bool is_first = parent->restarts == 0;
  bool may_wait = opts->is_elastic && (!is_first || opts->discovery_script);
  bool is_waiting = false;
  double deadline = parent->seconds + opts->elastic_timeout_seconds;
  FOR_EACH_HOST (host, parent) {
    host->ranks = host->started_ranks = 0;
    if (!opts->is_elastic) host->usable_at = 0;
  }
  for (membership_connect(parent); !self->has_failed; events_poll(self)) {
    bool awaits_answer =
        (is_first || !opts->is_elastic) && has_host_in_state(self, HOST_CONNECTING);
    if (!snapshots_copy_to_hosts(parent, NULL) || awaits_answer) continue;
    if (has_host_in_state(self, HOST_CLOSED) && !opts->min_ranks) {
      attempt_fail(self, EXIT_FAILURE, "the job needs %s",
                   parent->host_count > 1 ? "every host, unless --min-np is given" : "its host");
      return;
    }
    self->ranks = place_ranks(parent->hosts, parent->host_count, opts, is_first);
    if (self->ranks > 0) return;
    FOR_EACH_HOST (host, parent) host->ranks = 0;
    if (!may_wait) {
      attempt_fail(self, EXIT_FAILURE, "%s", halay_last_error());
    } else if (parent->seconds > deadline) {
      attempt_fail(self, EXIT_FAILURE, "%s, and no more came within %g s (--elastic-timeout)",
                   halay_last_error(), opts->elastic_timeout_seconds);
    } else if (!is_waiting) {
      output_message(&parent->output, "%s%s%s, so the job waits for up to %g s", parent->change,
                     *parent->change ? "; " : "", halay_last_error(),
                     opts->elastic_timeout_seconds);
      is_waiting = true;
      if (parent->snapshots.are_taken) strcpy(parent->change, "there are enough slots again");
    }
  }
  if (is_waiting) *parent->change = '\0';
}

/* Ranks on this host get the variable through mpirun, and the others through their host daemons. */
static void set_variable(attempt *self, const char *name, const char *value) {
  char *entry = format_string("%s=%s", name, value);
  setenv(name, value, 1);
  attempt_send_to_hosts(self, MSG_ENV_VAR, 0, entry);
  free(entry);
}

static void tell_hosts_of_attempt(attempt *self) {
  job *parent = self->job;
  char text[256];
  snprintf(text, sizeof text, "%d", parent->restarts);
  set_variable(self, "HALAYRUN_RESTART_COUNT", text);
  if (options_keep_snapshots(&parent->opts)) {
    snprintf(text, sizeof text, SHM_DIR "%s", parent->name);
    set_variable(self, SNAPSHOT_STORE_ENV, text);
  }
  const job_snapshots *snapshots = &parent->snapshots;
  bool has_snapshot = *snapshots->names[WHOLE_SNAPSHOT];
  if (has_snapshot || *snapshots->loss) {
    snprintf(text, sizeof text, SHM_DIR "%s/%s", parent->name, snapshots->names[WHOLE_SNAPSHOT]);
    set_variable(self, SNAPSHOT_ENV, has_snapshot ? text : "");
    set_variable(self, LOST_SNAPSHOT_ENV, snapshots->loss);
  }
  if (*snapshots->loss) output_message(&parent->output, "%s", snapshots->loss);
  parent->snapshots.is_loss_reported = *snapshots->loss;
  FOR_EACH_HOST (host, parent) {
    if (host->state != HOST_READY) continue;
    channel_send(&host->daemon, MSG_BEGIN_ATTEMPT, host->ranks, self->session_name);
    channel_write(&host->daemon);
  }
}

static void start_mpirun(attempt *self) {
  mpi_layout layout = {.session_name = self->session_name};
  strlist command = {0};
  describe_layout(self->job->hosts, self->job->host_count, &layout);
  STRLIST_ADD(&command, own_path(), AS_MPIRUN_REAPER, self->session_name);
  mpirun_command(&self->job->mpi, &self->job->opts, &layout, &command);
  job_show_command(self->job, &command);
  if (has_host_in_state(self, HOST_CLOSED) && !*self->job->change)
    output_message(&self->job->output, "going on with %d rank(s) on %zu host(s)", layout.ranks,
                   layout.hosts.count);

  char socket_name[NAME_BYTES];
  self->ssh_shim_listener = local_socket_listen(socket_name);
  setenv(SUPERVISOR_SOCKET_ENV, socket_name, 1);
  FOR_EACH_HOST (host, self->job)
    if (host->is_local && host->ranks > 0) setenv(HOST_DAEMON_SOCKET_ENV, host->socket_name, 1);
  int child_end = -1;
  pipe_from_child(&self->mpirun_output.read_fd, &child_end);
  self->is_mpirun_running = true;
  self->reaper = process_start(command.items, isatty(STDIN_FILENO) ? -1 : STDIN_FILENO, child_end,
                               child_end, CHILD_DETACHED);
  close(child_end);
  unsetenv(SUPERVISOR_SOCKET_ENV);
  unsetenv(HOST_DAEMON_SOCKET_ENV);
  strlist_clear(&command);
  strlist_clear(&layout.hosts);
}

static void fail_start_timeout(attempt *self) {
  strlist late = {0};
  FOR_EACH_HOST (host, self->job)
    if (host->started_ranks < host->ranks) strlist_add(&late, "%s", host->spec.name);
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
  double start_deadline = self->job->seconds + opts->start_timeout_seconds;
  double end_deadline = INFINITY;
  while (!self->has_failed && self->is_mpirun_running && self->job->seconds < end_deadline) {
    events_poll(self);
    /* MSG_RANK_STARTED may be queued behind output that nobody reads, so the deadline moves. */
    if (output_is_full(&self->job->output))
      start_deadline = self->job->seconds + opts->start_timeout_seconds;
    if (self->started_ranks < self->ranks && self->job->seconds > start_deadline)
      fail_start_timeout(self);
    if (self->ended_ranks == self->ranks && attempt_is_stopping(self)) {
      self->is_planned |= !self->has_failed;
      attempt_fail(self, 128 + SIGTERM, "the job was stopped");
    }
    if (self->ended_ranks == self->ranks)
      end_deadline = fmin(end_deadline, self->job->seconds + mpirun_exit_seconds);
    if (self->job->seconds > self->stop_requested_at + opts->grace_seconds) {
      self->job->output.may_drop_lines = true;
      attempt_fail(self, 128 + SIGTERM, "the ranks did not end within %g s (--grace-period)",
                   opts->grace_seconds);
    }
    if (self->job->seconds > self->withdrawn_at + opts->grace_seconds) attempt_end_as_planned(self);
  }
  if (self->has_failed && !self->is_reported) return;
  if (!self->has_failed && self->mpirun_status == 0 && self->started_ranks == self->ranks) return;
  for (end_deadline = self->job->seconds + drain_seconds; self->job->seconds < end_deadline;)
    events_poll(self);
  mpi_start_fail_if_rank_exited(self);
  if (self->mpirun_status != 0)
    attempt_fail(self, exit_code_of(self->mpirun_status), "mpirun %s",
                 describe_exit(self->mpirun_status));
  else if (self->started_ranks < self->ranks)
    attempt_fail(self, EXIT_FAILURE, "mpirun ended after starting %d of %d rank(s)",
                 self->started_ranks, self->ranks);
}

static bool is_any_host_ending_attempt(const job *self) {
  FOR_EACH_HOST (host, self) {
    if (host->is_ending_attempt) return true;
  }
  return false;
}

/* Ranks that will resume from a snapshot have nothing to save, so they are killed at once. */
static void end_attempt(attempt *self) {
  job *parent = self->job;
  self->phase = PHASE_STOPPING;
  self->is_final |= self->exit_code == 0 || parent->is_stop_requested ||
                    (parent->restarts == parent->opts.max_restarts && !parent->opts.is_elastic);
  bool kills = parent->snapshots.are_taken && !self->is_final;
  attempt_send_to_hosts(self, MSG_END_ATTEMPT, kills, parent->snapshots.names[WHOLE_SNAPSHOT]);
  FOR_EACH_HOST (host, parent) host->is_ending_attempt = host->state == HOST_READY;
  while (is_any_host_ending_attempt(parent)) events_poll(self);
  snapshots_forget_new(parent);
  channel_close(&self->mpirun_output);
  FOR_EACH_HOST (host, parent) channel_close(&host->ssh_shim);
  close(self->ssh_shim_listener);
  self->ssh_shim_listener = -1;
  for (double deadline = parent->seconds + mpirun_exit_seconds;
       self->reaper && parent->seconds < deadline;)
    events_poll(self);
}

static void run_attempt(attempt *self) {
  make_unique_name(self->session_name);
  place_attempt(self);
  if (!self->has_failed && (!output_open_files(&self->job->output, self->ranks) ||
                            !session_dir_create(self->session_name)))
    attempt_fail(self, EXIT_FAILURE, "%s", halay_last_error());
  self->is_final |= self->has_failed;
  if (self->has_failed) return;
  self->phase = PHASE_RUNNING;
  self->rank_states = allocate((size_t)self->ranks, sizeof *self->rank_states);
  tell_hosts_of_attempt(self);
  start_mpirun(self);
  wait_for_ranks(self);
  end_attempt(self);
  session_dir_remove(self->session_name);
  free(self->rank_states);
}

static void end_job(job *self) {
  attempt idle = attempt_new(self);
  idle.phase = PHASE_STOPPING;
  idle.is_final = idle.has_failed = idle.is_reported = true;
  FOR_EACH_HOST (host, self) {
    if (host->state == HOST_CONNECTING) job_host_close(host);
  }
  attempt_send_to_hosts(&idle, MSG_STOP, 0, "");
  while (has_host_in_state(&idle, HOST_READY)) events_poll(&idle);
  process_kill_descendants();
  session_dir_remove(self->name);
  while (output_flush(&self->output) >= 0) events_poll(&idle);
}

static void begin_job(job *self) {
  make_unique_name(self->name);
  process_raise_open_file_limit();
  self->signal_fd = process_become_subreaper();
  self->watch = stopwatch_start();
  self->snapshots.failing_since = INFINITY;
  self->hosts = allocate(MAX_HOSTS, sizeof *self->hosts);
  membership_set_hosts(self, &self->listed);
}

int supervisor_run(job *self) {
  begin_job(self);
  attempt latest;
  do {
    latest = attempt_new(self);
    run_attempt(&latest);
  } while (restarts_decide(&latest));
  if (latest.exit_code != 0 && !self->has_had_sigint) final_save(self);
  end_job(self);
  if (latest.exit_code != 0 || !self->output.write_errno) return latest.exit_code;
  fprintf(stderr, "halayrun: the job's output was lost: %s\n", strerror(self->output.write_errno));
  return EXIT_FAILURE;
}
