#include "launch/job.h"

#include "cli/outcome.h"
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/scratch.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

/* For the other ranks to print what they know of a failure; for mpirun to follow its ranks. */
static const double settling_seconds = 0.3;
static const double lingering_seconds = 10;

static bool has_member(const job *self, member_state state) {
  for (size_t i = 0; i < self->member_count; i++)
    if (self->members[i].state == state) return true;
  return false;
}

static void show_command(job *self, const words *command) {
  if (!self->owner->given.is_verbose) return;
  char *text = words_quote(command);
  output_say(&self->owner->output, "running %s", text);
  free(text);
}

static void call_hosts(job *self) {
  const options *given = &self->owner->given;
  for (size_t i = 0; i < self->member_count; i++) {
    self->members[i].host = &self->owner->hosts.items[i];
    words command = {0};
    keeper_command(given, self->members[i].host, &command);
    show_command(self, &command);
    words_clear(&command);
    member_call(&self->members[i], given, self->name);
  }
  while (!self->has_failed && has_member(self, CALLED) && self->seconds < given->start_seconds)
    job_serve(self);
  char reason[64];
  snprintf(reason, sizeof reason, "no answer within %g s (--start-timeout)", given->start_seconds);
  for (size_t i = 0; i < self->member_count && !self->has_failed; i++)
    if (self->members[i].state == CALLED) job_lose(self, &self->members[i], reason);
  if (has_member(self, GONE) && !given->min_ranks)
    job_fail(self, EXIT_FAILURE, "the job needs %s",
             self->member_count > 1 ? "every host, unless --min-np is given" : "its host");
}

static void start_mpirun(job *self) {
  mpi_layout layout = {.job_name = self->name};
  words command = {0};
  describe_layout(self->members, self->member_count, &layout);
  WORDS_ADD(&command, own_path(), AS_GUARD, self->name);
  mpirun_command(&self->owner->mpi, &self->owner->given, &layout, &command);
  show_command(self, &command);
  if (has_member(self, GONE))
    output_say(&self->owner->output, "going on with %d rank(s) on %zu host(s)", layout.ranks,
               layout.hosts.count);

  char socket_name[NAME_BYTES];
  self->agent_listener = local_socket_listen(socket_name);
  setenv(LAUNCHER_VARIABLE, socket_name, 1);
  for (const member *one = self->members; one < self->members + self->member_count; one++)
    if (one->is_here && one->ranks > 0) setenv(KEEPER_VARIABLE, one->socket_name, 1);
  int theirs = -1;
  pipe_from_child(&self->mpirun_output.from, &theirs);
  self->mpirun = process_start_survivor(command.items, isatty(STDIN_FILENO) ? -1 : STDIN_FILENO,
                                        theirs, theirs);
  close(theirs);
  unsetenv(LAUNCHER_VARIABLE);
  unsetenv(KEEPER_VARIABLE);
  words_clear(&command);
  words_clear(&layout.hosts);
}

static void fail_to_start(job *self) {
  words late = {0};
  for (const member *one = self->members; one < self->members + self->member_count; one++)
    if (one->started_ranks < one->ranks) words_add(&late, "%s", one->host->name);
  char *names = words_join(&late, ", ");
  job_fail(self, EXIT_FAILURE,
           "mpirun started no ranks on %s within %g s (--start-timeout); its daemons must be able "
           "to connect back to this host, so check firewalls and --network-interface",
           names, self->owner->given.start_seconds);
  free(names);
  words_clear(&late);
}

static void supervise(job *self) {
  const options *given = &self->owner->given;
  double start_by = self->seconds + given->start_seconds;
  double end_by = INFINITY;
  while (!self->has_failed && self->mpirun && self->seconds < end_by) {
    job_serve(self);
    /* News of a start may be waiting behind lines that nobody reads. */
    if (output_is_full(&self->owner->output)) start_by = self->seconds + given->start_seconds;
    if (self->started_ranks < self->ranks && self->seconds > start_by) fail_to_start(self);
    if (self->ended_ranks == self->ranks) end_by = fmin(end_by, self->seconds + lingering_seconds);
    if (self->seconds > self->asked_to_end_at + given->grace_seconds) {
      self->owner->output.is_hurried = true;
      job_fail(self, 128 + SIGTERM, "the ranks did not end within %g s (--grace-period)",
               given->grace_seconds);
    }
  }
  if (!self->has_failed && self->mpirun_status == 0 && self->started_ranks == self->ranks) return;
  for (end_by = self->seconds + settling_seconds; self->seconds < end_by;) job_serve(self);
  char *how = describe_exit(self->mpirun_status);
  if (self->mpirun_status != 0)
    job_fail(self, exit_code_of(self->mpirun_status), "mpirun %s", how);
  else if (self->started_ranks < self->ranks)
    job_fail(self, EXIT_FAILURE, "mpirun ended after starting %d of %d rank(s)",
             self->started_ranks, self->ranks);
  free(how);
}

static void stop(job *self) {
  self->phase = STOPPING;
  for (size_t i = 0; i < self->member_count; i++)
    if (self->members[i].state == CALLED) member_hang_up(&self->members[i]);
  job_tell_keepers(self, STOP, 0);
  while (has_member(self, PRESENT)) job_serve(self);
  process_end_descendants();
  scratch_remove(self->name);
  channel_close(&self->mpirun_output);
  if (self->agent_listener >= 0) close(self->agent_listener);
  self->agent_listener = -1;
  while (output_flush(&self->owner->output) >= 0) job_serve(self);
}

int job_run(launcher *owner, bool *has_run) {
  job self = {.owner = owner,
              .members = allocate(owner->hosts.count, sizeof(member)),
              .member_count = owner->hosts.count,
              .mpirun_output = {.from = -1, .to = -1},
              .agent_listener = -1,
              .watch = stopwatch_start(),
              .asked_to_end_at = INFINITY};
  make_unique_name(self.name);
  call_hosts(&self);
  if (!self.has_failed) {
    self.ranks = place_ranks(self.members, self.member_count, &owner->given);
    if (self.ranks == 0 || !output_open_files(&owner->output, self.ranks) ||
        !scratch_make(self.name))
      job_fail(&self, EXIT_FAILURE, "%s", halay_last_error());
  }
  *has_run = !self.has_failed;
  if (*has_run) {
    self.phase = RUNNING;
    start_mpirun(&self);
    supervise(&self);
  }
  stop(&self);
  free(self.members);
  return self.exit_code;
}
