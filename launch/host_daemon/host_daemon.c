#include "launch/host_daemon/host_daemon.h"

#include "cli/errors.h"
#include "core/os/host_identity.h"
#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/common/process.h"
#include "launch/common/session_dir.h"
#include "launch/common/strings.h"
#include "launch/host_daemon/snapshot_copy.h"
#include "launch/host_daemon/spares.h"

#include <errno.h>
#include <net/if.h>
#include <poll.h>
#include <pwd.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct host_daemon {
  channel supervisor;
  int signal_fd, listener;
  char socket_name[NAME_BYTES], job_name[NAME_BYTES];
  char *interfaces;
  strlist program;
  host_topology topology;
  bool binds_ranks, has_peers, has_had_attempt, is_stopping;
  snapshot_store store;
  snapshot_copier copier;
  pid_t saver;                    /* the child that writes the snapshot to disk */
  spare_list spares, next_spares; /* for this attempt's ranks, and for the next one's */

  char session_name[NAME_BYTES]; /* empty between attempts */
  char kept_snapshot[SNAPSHOT_NAME_BYTES];
  bool has_had_ranks, is_ending_attempt;
  int local_size;
  pid_t mpi_daemon;
  channel *ranks; /* to the rank wrappers, and briefly to the library in a rank */
  size_t rank_count;
  double host_timeout_seconds, silent_seconds, stopping_seconds, seconds_since_heartbeat;
} host_daemon;

static bool has_interface(char *names) {
  (void)fail("it has no network interface %s", names);
  for (char *name = strsep(&names, ","); name; name = strsep(&names, ","))
    if (strchr(name, '/') || if_nametoindex(name) != 0) return true; /* MPI checks a subnet */
  return false;
}

static bool prepare_host(host_daemon *self, const message *msg) {
  snprintf(self->job_name, sizeof self->job_name, "%s", msg->text);
  self->store.folder = format_string(SHM_DIR "%s", self->job_name);
  self->binds_ranks = msg->number;
  if (!session_dir_create(self->job_name) || !topology_load(&self->topology)) return false;
  self->copier.timeout_seconds = (int)self->host_timeout_seconds;
  char *endpoint =
      self->has_peers ? copier_listen(&self->copier, self->interfaces) : format_string("none");
  if (!endpoint) return fail("cannot listen for the other hosts: %s", strerror(errno));
  char identity[IDENTITY_BYTES];
  host_identity(identity);
  host_resources resources = self->topology.resources;
  char *report =
      format_string("%s %d %d %d %s %s %s", HALAY_VERSION, resources.gpus, resources.numa_nodes,
                    resources.cpus, self->socket_name, endpoint, identity);
  channel_send(&self->supervisor, MSG_HOST_READY, 0, report);
  free(report);
  free(endpoint);
  return true;
}

/* mpirun writes the command in csh's syntax if the user's login shell is csh or tcsh. Otherwise
 * bash is best, because dash would unblock SIGTERM for MPI's daemon. */
static void start_mpi_daemon(host_daemon *self, char *command) {
  const struct passwd *user = getpwuid(getuid());
  char *argv[] = {"/bin/sh", "-c", command, NULL};
  char *with_bash[] = {"/bin/bash", "--norc", "-c", command, NULL};
  bool is_csh = user && strstr(user->pw_shell, "csh");
  if (is_csh) argv[0] = user->pw_shell;
  self->mpi_daemon = process_start(!is_csh && access(with_bash[0], X_OK) == 0 ? with_bash : argv,
                                   -1, STDERR_FILENO, STDERR_FILENO, CHILD_HELPER);
}

static void send_to_ranks(host_daemon *self, message_kind kind, int number, const char *text) {
  for (size_t i = 0; i < self->rank_count; i++) {
    channel_send(&self->ranks[i], kind, number, text);
    channel_write(&self->ranks[i]);
  }
}

/* A rank wrapper terminates its program when it reads the end of its socket. */
static void end_ranks(host_daemon *self) {
  self->is_ending_attempt = true;
  for (size_t i = 0; i < self->rank_count; i++) shutdown(self->ranks[i].write_fd, SHUT_WR);
}

static void stop(host_daemon *self) {
  self->is_stopping = true;
  end_ranks(self);
}

static bool begin_attempt(host_daemon *self, const message *msg) {
  snprintf(self->session_name, sizeof self->session_name, "%s", msg->text);
  self->has_had_attempt = true;
  self->local_size = msg->number;
  if (self->next_spares.count != self->local_size) spares_kill(&self->next_spares);
  self->spares = self->next_spares;
  self->next_spares = (spare_list){0};
  return session_dir_create(self->session_name);
}

/* Runs once the attempt's ranks have ended. */
static void finish_attempt(host_daemon *self) {
  process_kill_descendants_but(self->next_spares.pids, (size_t)self->next_spares.count);
  spares_forget(&self->spares);
  self->copier.fetch_count = 0;
  while (self->rank_count > 0) channel_close(&self->ranks[--self->rank_count]);
  session_dir_remove(self->session_name);
  store_drop_all_but(&self->store, self->kept_snapshot);
  store_set_restart_request(&self->store, false);
  *self->session_name = '\0';
  self->is_ending_attempt = self->has_had_ranks = false;
  self->mpi_daemon = 0;
  self->stopping_seconds = 0;
  channel_send(&self->supervisor, MSG_ATTEMPT_ENDED, 0, "");
  channel_write(&self->supervisor);
}

static void handle_snapshot_message(host_daemon *self, const message *msg) {
  switch (msg->kind) {
  case MSG_KEEP_SNAPSHOTS:
    self->store.own_part = msg->number;
    self->has_peers = *msg->text;
    process_raise_open_file_limit();
    break;
  case MSG_COPY_PART: copier_fetch(&self->copier, msg); break;
  case MSG_SNAPSHOT_IS_WHOLE:
    store_recycle(&self->store, msg->text);
    send_to_ranks(self, msg->kind, 0, "");
    break;
  case MSG_REQUEST_RESTART: store_set_restart_request(&self->store, true); break;
  case MSG_SAVE_SNAPSHOT: self->saver = store_start_save(&self->store, msg->text); break;
  default: break;
  }
}

static bool handle_supervisor_message(host_daemon *self, message *msg) {
  char *value = msg->text;
  switch (msg->kind) {
  case MSG_ENV_VAR:
    strsep(&value, "=");
    if (value && strcmp(msg->text, HOST_DAEMON_SOCKET_ENV) != 0) setenv(msg->text, value, 1);
    break;
  case MSG_ARGUMENT: strlist_add(&self->program, "%s", value); break;
  case MSG_WORKING_DIR:
    return chdir(value) == 0 ||
           fail("cannot enter the working directory %s: %s", value, strerror(errno));
  case MSG_INTERFACES: self->interfaces = format_string("%s", value); return has_interface(value);
  case MSG_HOST_TIMEOUT: self->host_timeout_seconds = msg->number; break;
  case MSG_PREPARE: return prepare_host(self, msg);
  case MSG_START_MPI_DAEMON: start_mpi_daemon(self, value); break;
  case MSG_SIGNAL:
  case MSG_RANKS_MAY_GO_ON: send_to_ranks(self, msg->kind, msg->number, ""); break;
  case MSG_BEGIN_ATTEMPT: return begin_attempt(self, msg);
  case MSG_END_ATTEMPT:
    snprintf(self->kept_snapshot, sizeof self->kept_snapshot, "%s", value);
    if (msg->number) send_to_ranks(self, MSG_SIGNAL, SIGKILL, "");
    end_ranks(self);
    break;
  case MSG_START_SPARES:
    spares_start(&self->next_spares, &self->program, self->binds_ranks ? &self->topology : NULL,
                 self->local_size);
    break;
  case MSG_STOP: stop(self); break;
  default: handle_snapshot_message(self, msg); break;
  }
  return true;
}

static void report_error(host_daemon *self, const char *reason) {
  if (!self->is_stopping) channel_send(&self->supervisor, MSG_HOST_ERROR, 0, reason);
  stop(self);
}

static bool read_supervisor(host_daemon *self) {
  if (!channel_read(&self->supervisor)) return false;
  self->silent_seconds = 0;
  for (message msg; channel_next_message(&self->supervisor, &msg);)
    if (!self->is_stopping && !handle_supervisor_message(self, &msg))
      report_error(self, halay_last_error());
  return true;
}

static void start_rank(const host_daemon *self, channel *wrapper, int local_rank, int local_size) {
  for (size_t i = 0; i < self->program.count; i++)
    channel_send(wrapper, MSG_ARGUMENT, 0, self->program.items[i]);
  char *cpus =
      self->binds_ranks ? topology_cpus_of_rank(&self->topology, local_rank, local_size) : NULL;
  if (local_size == self->spares.count && self->spares.pids[local_rank])
    channel_send(wrapper, MSG_USE_SPARE, self->spares.pids[local_rank],
                 self->spares.socket_names[local_rank]);
  channel_send(wrapper, MSG_START_RANK, (int)self->host_timeout_seconds, cpus ? cpus : "");
  free(cpus);
}

static bool read_rank_wrapper(host_daemon *self, channel *rank) {
  if (!channel_read(rank)) return false;
  for (message msg; channel_next_message(rank, &msg);) {
    if (msg.kind == MSG_REGISTER_RANK) {
      if (!*self->session_name) return false;
      self->has_had_ranks = true;
      start_rank(self, rank, msg.number, (int)strtol(msg.text, NULL, 10));
    } else if (msg.kind != MSG_CREATE_SNAPSHOT_FILE) {
      channel_send_bytes(&self->supervisor, msg.kind, msg.number, msg.text, msg.bytes);
    } else if (store_create_file(&self->store, msg.number, msg.text)) {
      channel_send(rank, MSG_CREATE_SNAPSHOT_FILE, 0, "");
    } else {
      report_error(self, halay_last_error());
    }
  }
  return true;
}

static void accept_rank_wrappers(host_daemon *self) {
  for (int fd = 0; (fd = local_socket_accept(self->listener)) >= 0;) {
    self->ranks = reallocate(self->ranks, (self->rank_count + 1) * sizeof *self->ranks);
    self->ranks[self->rank_count++] = (channel){.read_fd = fd, .write_fd = fd};
    if (self->is_ending_attempt) end_ranks(self);
  }
}

static void handle_signals(host_daemon *self) {
  for (int number = 0; (number = process_next_signal(self->signal_fd, NULL));)
    if (number == SIGTERM && self->has_had_attempt)
      channel_send(&self->supervisor, MSG_HOST_GOT_SIGTERM, 0, "");
    else if (number != SIGCHLD && number != SIGUSR1 && number != SIGUSR2)
      report_error(self, "halayrun was told to end there");
  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    copier_note_exit(&self->copier, child, status, &self->supervisor);
    if (child == self->saver && status != 0)
      channel_send(&self->supervisor, MSG_SAVE_ENDED, false, "the snapshot's save was cut short");
    spares_note_exit(&self->next_spares, child);
    if (spares_note_exit(&self->spares, child) && !self->is_ending_attempt) {
      char text[16];
      snprintf(text, sizeof text, "%d", status);
      send_to_ranks(self, MSG_SPARE_EXITED, child, text);
    }
    if (child != self->mpi_daemon) continue;
    /* Once ranks have started, their own exit statuses explain a failure better. */
    if (status != 0 && !self->has_had_ranks && !self->is_ending_attempt) {
      (void)fail("MPI's daemon %s", describe_exit(status));
      report_error(self, halay_last_error());
    }
    channel_send(&self->supervisor, MSG_MPI_DAEMON_EXITED, 0, "");
    self->mpi_daemon = 0;
  }
}

static bool is_outbox_full(const host_daemon *self) {
  return self->supervisor.outbox.length >= QUEUE_FULL_BYTES;
}

/* Returns false once the connection to the supervisor has closed. */
static bool poll_once(host_daemon *self) {
  enum { FIXED = 5 };
  size_t count = self->rank_count;
  struct pollfd *fds = allocate(FIXED + count, sizeof *fds);
  fds[0] = (struct pollfd){self->supervisor.read_fd, POLLIN, 0};
  fds[1] =
      (struct pollfd){self->supervisor.outbox.length ? self->supervisor.write_fd : -1, POLLOUT, 0};
  fds[2] = (struct pollfd){self->signal_fd, POLLIN, 0};
  fds[3] = (struct pollfd){self->listener, POLLIN, 0};
  fds[4] = (struct pollfd){self->copier.listener, POLLIN, 0};
  for (size_t i = 0; i < count; i++) {
    const channel *wrapper = &self->ranks[i];
    fds[FIXED + i] = (struct pollfd){is_outbox_full(self) ? -1 : wrapper->read_fd,
                                     wrapper->outbox.length ? POLLIN | POLLOUT : POLLIN, 0};
  }
  poll(fds, FIXED + count, TICK_MS);
  bool is_connected = !fds[0].revents || read_supervisor(self);
  handle_signals(self);
  for (size_t i = count; i-- > 0;) {
    channel *rank = &self->ranks[i];
    if (!fds[FIXED + i].revents || read_rank_wrapper(self, rank)) {
      channel_write(rank);
    } else {
      channel_close(rank);
      *rank = self->ranks[--self->rank_count];
    }
  }
  accept_rank_wrappers(self);
  if (fds[4].revents) copier_accept(&self->copier);
  free(fds);
  return is_connected && channel_write(&self->supervisor);
}

static bool update_timers(host_daemon *self, double seconds) {
  self->silent_seconds += seconds;
  self->seconds_since_heartbeat += seconds;
  if (self->is_ending_attempt && !is_outbox_full(self)) self->stopping_seconds += seconds;
  if (self->seconds_since_heartbeat >= 0.5 && self->supervisor.outbox.length == 0) {
    channel_send(&self->supervisor, MSG_HEARTBEAT, 0, "");
    channel_write(&self->supervisor);
    self->seconds_since_heartbeat = 0;
  }
  return self->silent_seconds < self->host_timeout_seconds;
}

static bool have_ranks_ended(const host_daemon *self) {
  return self->is_ending_attempt && self->supervisor.outbox.length == 0 &&
         (self->rank_count == 0 || self->stopping_seconds > KILL_DELAY_SECONDS + 1);
}

int host_daemon_main(void) {
  static host_daemon self = {.supervisor = {.read_fd = STDIN_FILENO, .write_fd = STDOUT_FILENO},
                             .copier = {.store = &self.store, .listener = -1},
                             .host_timeout_seconds = 60};
  self.signal_fd = process_become_subreaper();
  self.listener = local_socket_listen(self.socket_name);
  setenv(HOST_DAEMON_SOCKET_ENV, self.socket_name, 1);
  set_nonblocking(STDOUT_FILENO);
  queue_push(&self.supervisor.outbox, "\n", 1); /* a login script may have left a line open */
  stopwatch watch = stopwatch_start();
  while (poll_once(&self) && update_timers(&self, unsuspended_lap(&watch))) {
    if (!have_ranks_ended(&self)) continue;
    if (self.is_stopping) break;
    finish_attempt(&self);
  }
  if (!*self.job_name && !self.is_stopping)
    fprintf(stderr, "the remote shell must forward standard input; kubectl exec needs -i\n");
  process_kill_descendants();
  session_dir_remove(self.session_name);
  session_dir_remove(self.job_name);
  return EXIT_SUCCESS;
}
