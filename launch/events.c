/* What the launcher hears from keepers, mpirun, agents and signals, and what it does about it. */
#include "cli/outcome.h"
#include "launch/job.h"
#include "launch/process.h"
#include "launch/roles.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

void job_fail(job *self, int exit_code, const char *format, ...) {
  if (self->has_failed) return;
  self->has_failed = true;
  self->exit_code = exit_code;
  char text[2048];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  output_say(&self->owner->output, "%s", text);
}

void job_tell_keepers(job *self, message_kind kind, int number) {
  for (member *one = self->members; one < self->members + self->member_count; one++)
    if (one->state != GONE) channel_send(&one->keeper, kind, number, "");
}

static void hear_shell_errors(job *self, member *one) {
  bool is_open = channel_read(&one->shell_errors);
  for (message line; channel_take(&one->shell_errors, &line);) {
    if (!*line.text) continue;
    if (self->owner->given.is_verbose || (one->state == PRESENT && !self->has_failed))
      output_say(&self->owner->output, "%s: %s", one->host->name, line.text);
    if (one->state == CALLED) snprintf(one->last_words, sizeof one->last_words, "%s", line.text);
  }
  if (!is_open) channel_close(&one->shell_errors);
}

void job_lose(job *self, member *lost, const char *reason) {
  const char *name = lost->host->name;
  if (self->phase == CALLING)
    output_say(&self->owner->output, "cannot use %s: %s", name, reason);
  else if (self->phase == RUNNING && lost->ranks > 0)
    job_fail(self, EXIT_FAILURE, "lost %s: %s", name, reason);
  member_hang_up(lost);
}

static void note_rank_end(job *self, const member *one, int rank, int status) {
  self->ended_ranks++;
  if (status == 0) return;
  if (self->owner->is_asked_to_end && exit_code_of(status) == 128 + SIGUSR1)
    job_fail(self, 128 + SIGTERM,
             "the program has ended without a checkpoint, since it does not handle SIGUSR1, or did "
             "not yet");
  if (self->owner->given.is_doctor && exit_code_of(status) == EXIT_FAILURE)
    job_fail(self, EXIT_FAILURE, "the check did not pass");
  char *how = describe_exit(status);
  job_fail(self, exit_code_of(status), "rank %d on %s %s", rank, one->host->name, how);
  free(how);
}

static void note_message(job *self, member *one, message *news) {
  switch (news->kind) {
  case READY:
    if (!member_welcome(one, &self->owner->given, news->text))
      job_lose(self, one, halay_last_error());
    break;
  case TROUBLE: job_lose(self, one, news->text); break;
  case DAEMON_ENDED: channel_close(&one->agent); break;
  case STARTED:
    one->started_ranks++;
    self->started_ranks++;
    if (self->owner->given.is_verbose)
      output_say(&self->owner->output, "rank %d is on %s, CPUs%s", news->number, one->host->name,
                 news->text + strcspn(news->text, " "));
    break;
  case OUTPUT:
  case ERRORS: output_rank_line(&self->owner->output, news); break;
  case ENDED: note_rank_end(self, one, news->number, (int)strtol(news->text, NULL, 10)); break;
  default: break;
  }
}

static void hear_keeper(job *self, member *one) {
  bool is_open = channel_read(&one->keeper);
  one->silent_seconds = 0;
  for (message news; channel_take(&one->keeper, &news);) note_message(self, one, &news);
  if (is_open || one->state == GONE) return;
  /* ssh closes its output a moment before it says why. */
  for (int i = 0; i < 8 && one->state == CALLED && one->shell_errors.from >= 0; i++)
    if (poll(&(struct pollfd){one->shell_errors.from, POLLIN, 0}, 1, TICK_MS / 8) > 0)
      hear_shell_errors(self, one);
  job_lose(self, one, *one->last_words ? one->last_words : "the connection was closed");
}

/* After a failure, mpirun only describes how the job was ended. */
static void hear_mpirun(job *self) {
  bool is_open = channel_read(&self->mpirun_output);
  for (message line; channel_take(&self->mpirun_output, &line);)
    if (line.text[strspn(line.text, "-")] && (!self->has_failed || self->owner->given.is_verbose))
      output_say(&self->owner->output, "mpirun: %s", line.text);
  if (!is_open) channel_close(&self->mpirun_output);
}

/* Returns the host that it is for, or NULL. */
static member *start_daemon(job *self, char *request) {
  const char *name = strsep(&request, " ");
  for (member *one = self->members; request && one < self->members + self->member_count; one++)
    if (one->state == PRESENT && strcasecmp(member_mpi_name(one), name) == 0) {
      channel_send(&one->keeper, DAEMON, 0, request);
      return one;
    }
  job_fail(self, EXIT_FAILURE, "mpirun wants to use %s, which is not one of the job's hosts", name);
  return NULL;
}

static void hear_agent(job *self) {
  channel agent = {.from = local_socket_accept(self->agent_listener), .to = -1};
  if (agent.from < 0) return;
  message request;
  bool has_asked = false;
  while (!has_asked && poll(&(struct pollfd){agent.from, POLLIN, 0}, 1, 5000) > 0 &&
         channel_read(&agent))
    has_asked = channel_take(&agent, &request);
  member *target = has_asked ? start_daemon(self, request.text) : NULL;
  channel_close(target ? &target->agent : &agent);
  if (target) target->agent = agent;
}

static void end_at_once(job *self, int number) {
  self->owner->is_asked_to_end = true;
  self->owner->output.is_hurried = true;
  job_fail(self, 128 + number, "ending the job on signal %d (%s)", number, strsignal(number));
}

/* A repeated SIGTERM changes nothing: schedulers often send one to a process and one to its group.
 */
static void ask_for_checkpoint(job *self) {
  if (self->owner->is_asked_to_end) return;
  self->owner->is_asked_to_end = true;
  self->asked_to_end_at = self->seconds;
  output_say(&self->owner->output, "asking the ranks to checkpoint and end within %g s",
             self->owner->given.grace_seconds);
  job_tell_keepers(self, SIGNAL, SIGUSR1);
}

static void hear_signals(job *self) {
  bool is_at_work = self->phase == RUNNING && self->started_ranks >= self->ranks;
  for (int number = 0; (number = process_take_signal(self->owner->signals));) {
    bool is_polite = number == SIGTERM || number == SIGUSR1;
    if (number == SIGUSR2 && is_at_work) job_tell_keepers(self, SIGNAL, number);
    if (number == SIGUSR2 || number == SIGCHLD) continue;
    if (is_polite && is_at_work && !self->has_failed)
      ask_for_checkpoint(self);
    else if (is_polite && self->phase == STOPPING)
      self->owner->is_asked_to_end = self->owner->output.is_hurried = true;
    else
      end_at_once(self, number);
  }
  if (self->owner->output.is_broken) end_at_once(self, SIGPIPE);
  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (child != self->mpirun) continue;
    self->mpirun = 0;
    self->mpirun_status = status;
  }
}

/* A keeper that is not being listened to is not silent. */
static void keep_time(job *self, bool is_listening) {
  double seconds = seconds_awake(&self->watch);
  self->seconds += seconds;
  if (self->seconds - self->last_beat_at >= 0.5) {
    job_tell_keepers(self, BEAT, 0);
    self->last_beat_at = self->seconds;
  }
  double limit = (double)self->owner->given.silence_seconds;
  if (self->phase == STOPPING) limit = fmin(limit, 3 * LAST_WORDS_SECONDS);
  for (member *one = self->members; one < self->members + self->member_count; one++) {
    if (one->state != PRESENT || !is_listening || (one->silent_seconds += seconds) < limit)
      continue;
    char reason[64];
    snprintf(reason, sizeof reason, "silent for %g s (--host-timeout)", limit);
    job_lose(self, one, reason);
  }
}

void job_serve(job *self) {
  enum { SIGNALS, OWN_OUTPUT, MPIRUN, AGENTS, FIXED };
  enum { KEEPER, SHELL_ERRORS, ORDERS, EACH };
  size_t count = FIXED + EACH * self->member_count;
  struct pollfd *files = allocate(count, sizeof *files);
  files[SIGNALS] = (struct pollfd){self->owner->signals, POLLIN, 0};
  files[OWN_OUTPUT] = (struct pollfd){output_flush(&self->owner->output), POLLOUT, 0};
  bool is_listening = !output_is_full(&self->owner->output);
  files[MPIRUN] = (struct pollfd){is_listening ? self->mpirun_output.from : -1, POLLIN, 0};
  files[AGENTS] = (struct pollfd){self->agent_listener, POLLIN, 0};
  for (size_t i = 0; i < self->member_count; i++) {
    member *one = &self->members[i];
    struct pollfd *its = files + FIXED + EACH * i;
    channel_write(&one->keeper);
    its[KEEPER] = (struct pollfd){is_listening ? one->keeper.from : -1, POLLIN, 0};
    its[SHELL_ERRORS] = (struct pollfd){is_listening ? one->shell_errors.from : -1, POLLIN, 0};
    its[ORDERS] = (struct pollfd){one->keeper.outbox.length ? one->keeper.to : -1, POLLOUT, 0};
  }
  poll(files, count, TICK_MS);
  keep_time(self, is_listening);
  for (size_t i = 0; i < self->member_count; i++) {
    member *one = &self->members[i];
    const struct pollfd *its = files + FIXED + EACH * i;
    if (its[SHELL_ERRORS].revents && one->state != GONE) hear_shell_errors(self, one);
    if (its[KEEPER].revents && one->state != GONE) hear_keeper(self, one);
  }
  if (files[MPIRUN].revents) hear_mpirun(self);
  if (files[AGENTS].revents) hear_agent(self);
  hear_signals(self);
  free(files);
}
