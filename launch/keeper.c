/* Stands for the launcher on one host, and ends the job there if the launcher falls silent. */
#include "cli/outcome.h"
#include "launch/channel.h"
#include "launch/local_socket.h"
#include "launch/machine.h"
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/scratch.h"
#include "launch/words.h"

#include <errno.h>
#include <net/if.h>
#include <poll.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct ward {
  channel warden;
  pid_t program; /* 0 unless it runs */
} ward;

typedef struct keeper {
  channel launcher;
  int signals, listener;
  char socket_name[NAME_BYTES], job_name[NAME_BYTES];
  words program;
  machine host;
  bool binds, has_had_wardens, is_stopping;
  pid_t daemon;
  ward *wards;
  size_t ward_count;
  double patience_seconds, silent_seconds, stopping_seconds, seconds_since_beat;
} keeper;

static bool has_interface(char *names) {
  (void)refuse("it has no network interface %s", names);
  for (char *name = strsep(&names, ","); name; name = strsep(&names, ","))
    if (strchr(name, '/') || if_nametoindex(name) != 0) return true; /* MPI checks a subnet */
  return false;
}

static bool survey(keeper *self, const message *order) {
  snprintf(self->job_name, sizeof self->job_name, "%s", order->text);
  self->binds = order->number;
  if (!scratch_make(self->job_name) || !machine_survey(&self->host)) return false;
  char identity[IDENTITY_BYTES];
  machine_identity(identity);
  machine_size size = self->host.size;
  char *facts = text_of("%s %d %d %d %s %s", HALAY_VERSION, size.gpus, size.numa_nodes, size.cpus,
                        self->socket_name, identity);
  channel_send(&self->launcher, READY, 0, facts);
  free(facts);
  return true;
}

/* mpirun writes the command for the user's login shell, if that is of csh's family. */
static void start_daemon(keeper *self, char *command) {
  const struct passwd *user = getpwuid(getuid());
  char *shell = user && strstr(user->pw_shell, "csh") ? user->pw_shell : "/bin/sh";
  setenv(KEEPER_VARIABLE, self->socket_name, 1);
  self->daemon =
      process_start((char *[]){shell, "-c", command, NULL}, -1, STDERR_FILENO, STDERR_FILENO);
}

/* A warden ends its program when its input ends. */
static void stop(keeper *self) {
  self->is_stopping = true;
  for (size_t i = 0; i < self->ward_count; i++) shutdown(self->wards[i].warden.to, SHUT_WR);
}

static bool obey(keeper *self, message *order) {
  char *value = order->text;
  switch (order->kind) {
  case VARIABLE:
    strsep(&value, "=");
    if (value) setenv(order->text, value, 1);
    break;
  case ARGUMENT: words_add(&self->program, "%s", value); break;
  case FOLDER:
    return chdir(value) == 0 ||
           refuse("cannot enter the working directory %s: %s", value, strerror(errno));
  case INTERFACE: return has_interface(value);
  case PATIENCE: self->patience_seconds = order->number; break;
  case SURVEY: return survey(self, order);
  case DAEMON: start_daemon(self, value); break;
  case SIGNAL:
    for (size_t i = 0; i < self->ward_count; i++)
      if (self->wards[i].program > 0) kill(self->wards[i].program, order->number);
    break;
  case STOP: stop(self); break;
  default: break;
  }
  return true;
}

static void complain(keeper *self, const char *reason) {
  if (!self->is_stopping) channel_send(&self->launcher, TROUBLE, 0, reason);
  stop(self);
}

static bool hear_launcher(keeper *self) {
  if (!channel_read(&self->launcher)) return false;
  self->silent_seconds = 0;
  for (message order; channel_take(&self->launcher, &order);)
    if (!self->is_stopping && !obey(self, &order)) complain(self, halay_last_error());
  return true;
}

static void brief(const keeper *self, channel *warden, int local_rank, int local_size) {
  for (size_t i = 0; i < self->program.count; i++)
    channel_send(warden, ARGUMENT, 0, self->program.items[i]);
  char *cpus = self->binds ? machine_share(&self->host, local_rank, local_size) : NULL;
  channel_send(warden, GO, 0, cpus ? cpus : "");
  free(cpus);
}

static bool hear_warden(keeper *self, ward *one) {
  if (!channel_read(&one->warden)) return false;
  for (message news; channel_take(&one->warden, &news);) {
    if (news.kind == STARTED) one->program = (pid_t)strtol(news.text, NULL, 10);
    if (news.kind == ENDED) one->program = 0;
    if (news.kind == HELLO)
      brief(self, &one->warden, news.number, (int)strtol(news.text, NULL, 10));
    else
      channel_send_bytes(&self->launcher, news.kind, news.number, news.text, news.bytes);
  }
  return true;
}

static void admit_wardens(keeper *self) {
  for (int file = 0; (file = local_socket_accept(self->listener)) >= 0;) {
    self->wards = resize(self->wards, (self->ward_count + 1) * sizeof *self->wards);
    self->wards[self->ward_count++] = (ward){.warden = {.from = file, .to = file}};
    self->has_had_wardens = true;
    if (self->is_stopping) stop(self);
  }
}

static void hear_signals(keeper *self) {
  for (int number = 0; (number = process_take_signal(self->signals));)
    if (number != SIGCHLD && number != SIGUSR1 && number != SIGUSR2)
      complain(self, "halayrun was told to end there");
  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (child != self->daemon) continue;
    /* Once there are ranks, their own ends say more. */
    if (status != 0 && !self->has_had_wardens) {
      char *how = describe_exit(status);
      (void)refuse("MPI's daemon %s", how);
      complain(self, halay_last_error());
      free(how);
    }
    channel_send(&self->launcher, DAEMON_ENDED, 0, "");
    self->daemon = 0;
  }
}

static bool is_held_up(const keeper *self) {
  return self->launcher.outbox.length >= QUEUE_FULL_BYTES;
}

/* False once the launcher is gone. */
static bool serve(keeper *self) {
  enum { FIXED = 4 };
  size_t count = self->ward_count;
  struct pollfd *files = allocate(FIXED + count, sizeof *files);
  files[0] = (struct pollfd){self->launcher.from, POLLIN, 0};
  files[1] = (struct pollfd){self->launcher.outbox.length ? self->launcher.to : -1, POLLOUT, 0};
  files[2] = (struct pollfd){self->signals, POLLIN, 0};
  files[3] = (struct pollfd){self->listener, POLLIN, 0};
  for (size_t i = 0; i < count; i++) {
    const channel *warden = &self->wards[i].warden;
    files[FIXED + i] = (struct pollfd){is_held_up(self) ? -1 : warden->from,
                                       warden->outbox.length ? POLLIN | POLLOUT : POLLIN, 0};
  }
  poll(files, FIXED + count, TICK_MS);
  bool is_heard = !files[0].revents || hear_launcher(self);
  hear_signals(self);
  for (size_t i = count; i-- > 0;) {
    ward *one = &self->wards[i];
    if (!files[FIXED + i].revents || hear_warden(self, one)) {
      channel_write(&one->warden);
    } else {
      channel_close(&one->warden);
      *one = self->wards[--self->ward_count];
    }
  }
  admit_wardens(self);
  free(files);
  return is_heard && channel_write(&self->launcher);
}

static bool keep_time(keeper *self, double seconds) {
  self->silent_seconds += seconds;
  self->seconds_since_beat += seconds;
  if (self->is_stopping && !is_held_up(self)) self->stopping_seconds += seconds;
  if (self->seconds_since_beat >= 0.5 && self->launcher.outbox.length == 0) {
    channel_send(&self->launcher, BEAT, 0, "");
    channel_write(&self->launcher);
    self->seconds_since_beat = 0;
  }
  return self->silent_seconds < self->patience_seconds;
}

static bool is_done(const keeper *self) {
  return self->is_stopping && self->launcher.outbox.length == 0 &&
         (self->ward_count == 0 || self->stopping_seconds > LAST_WORDS_SECONDS + 1);
}

int keeper_main(void) {
  static keeper self = {.launcher = {.from = STDIN_FILENO, .to = STDOUT_FILENO},
                        .patience_seconds = 60};
  self.signals = process_supervise();
  self.listener = local_socket_listen(self.socket_name);
  stop_blocking(STDOUT_FILENO);
  queue_push(&self.launcher.outbox, "\n", 1); /* a login script may have left a line open */
  stopwatch watch = stopwatch_start();
  while (serve(&self) && keep_time(&self, seconds_awake(&watch)) && !is_done(&self)) continue;
  process_end_descendants();
  scratch_remove(self.job_name);
  return EXIT_SUCCESS;
}
