#include "launch/rank_wrapper/rank_wrapper.h"

#include "cli/errors.h"
#include "core/os/processes.h"
#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/common/process.h"
#include "launch/common/strings.h"
#include "launch/hosts/topology.h"
#include "launch/mpirun/ssh_shim.h"
#include "launch/rank_wrapper/handover.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

enum { MAX_LINE_BYTES = 1 << 16 };

/* A SIGTERM for every process of a job reaches them one by one, within about this time. */
static const double sigterm_spread_seconds = 0.2;

typedef struct stream {
  message_kind kind;
  int fd;
  queue unsent;
} stream;

typedef struct rank_wrapper {
  int rank, signal_fd;
  channel daemon;
  strlist program;
  pid_t child;
  /* A spare is the host daemon's child, so the daemon reports its exit status. */
  pid_t spare;
  char spare_socket[NAME_BYTES];
  int spare_status; /* -1 until then */
  double host_timeout_seconds, stopped_seconds, seconds_since_check;
  stream streams[2];
  bool is_daemon_closed, is_terminating;
  bool is_job_stopping; /* the ranks have been asked to save and exit */
  bool program_got_sigterm;
  double seconds_until_sigterm, seconds_until_kill;
} rank_wrapper;

static int mpi_env_number(const char *open_mpi_variable, const char *mpich_variable) {
  const char *text = getenv(open_mpi_variable);
  if (!text) text = getenv(mpich_variable);
  if (text) return (int)strtol(text, NULL, 10);
  halay_fail(HALAY_ERROR_ORDER, "mpirun set neither %s nor %s", open_mpi_variable, mpich_variable);
  exit_with_error();
}

/* Receives the program's argv from the host daemon, and binds to the CPUs that the daemon names. */
static bool register_rank(rank_wrapper *self) {
  char size[16];
  snprintf(size, sizeof size, "%d",
           mpi_env_number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"));
  channel_send(&self->daemon, MSG_REGISTER_RANK,
               mpi_env_number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"), size);
  while (channel_write(&self->daemon) && channel_read(&self->daemon))
    for (message msg; channel_next_message(&self->daemon, &msg);) {
      if (msg.kind == MSG_ARGUMENT) strlist_add(&self->program, "%s", msg.text);
      if (msg.kind == MSG_USE_SPARE) {
        self->spare = msg.number;
        snprintf(self->spare_socket, sizeof self->spare_socket, "%s", msg.text);
      }
      if (msg.kind != MSG_START_RANK) continue;
      self->host_timeout_seconds = msg.number;
      if (*msg.text && !bind_to_cpus(msg.text))
        fprintf(stderr, "halayrun: rank %d runs unbound: %s\n", self->rank, halay_last_error());
      return true;
    }
  return false;
}

/* As under mpirun, stdout is a terminal, so that programs write each line at once. */
static bool open_terminal(int *parent_end, int *child_end) {
  *parent_end = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK);
  if (*parent_end < 0) return false;
  const char *path =
      grantpt(*parent_end) == 0 && unlockpt(*parent_end) == 0 ? ptsname(*parent_end) : NULL;
  *child_end = path ? open(path, O_RDWR | O_NOCTTY | O_CLOEXEC) : -1;
  struct termios modes;
  if (*child_end < 0 || tcgetattr(*child_end, &modes) != 0) {
    close(*parent_end);
    return false;
  }
  cfmakeraw(&modes);
  tcsetattr(*child_end, TCSANOW, &modes);
  return true;
}

static bool is_on_path(const char *name) {
  strlist dirs = {0};
  strlist_add_path_dirs(&dirs);
  bool is_found = false;
  for (size_t i = 0; i < dirs.count && !is_found; i++) {
    char *path = format_string("%s/%s", dirs.items[i], name);
    is_found = access(path, X_OK) == 0;
    free(path);
  }
  strlist_clear(&dirs);
  return is_found;
}

/* As under mpirun, a bare name that is not on the PATH may be in the working folder. */
static void locate_program(char **name) {
  if (strchr(*name, '/') || access(*name, X_OK) != 0 || is_on_path(*name)) return;
  char *here = format_string("./%s", *name);
  free(*name);
  *name = here;
}

static void start_program(rank_wrapper *self) {
  int output = -1;
  int errors = -1;
  if (!open_terminal(&self->streams[0].fd, &output)) pipe_from_child(&self->streams[0].fd, &output);
  pipe_from_child(&self->streams[1].fd, &errors);
  char rank[16];
  snprintf(rank, sizeof rank, "%d", self->rank);
  setenv(RANK_ENV, rank, 1);
  locate_program(&self->program.items[0]);
  if (self->spare && !hand_over_to_spare(self->spare_socket, output, errors)) self->spare = 0;
  self->child =
      self->spare ? self->spare
                  : process_start(self->program.items, STDIN_FILENO, output, errors, CHILD_PROGRAM);
  close(output);
  close(errors);
  char *cpus = bound_cpus();
  channel_send(&self->daemon, MSG_RANK_STARTED, self->rank, cpus);
  free(cpus);
}

/* Returns the first line's length, or 0 if it is unfinished. A progress bar's '\r' ends a line.
 */
static size_t first_line_bytes(const queue *text) {
  const char *front = queue_front(text);
  for (size_t i = 0; i < text->length; i++)
    if (front[i] == '\n' || i + 1 == MAX_LINE_BYTES ||
        (front[i] == '\r' && i + 1 < text->length && front[i + 1] != '\n'))
      return i + 1;
  return 0;
}

static void forward_lines(rank_wrapper *self, stream *source) {
  if (!queue_read(&source->unsent, source->fd)) {
    close(source->fd);
    source->fd = -1;
  }
  while (source->unsent.length > 0) {
    size_t bytes = first_line_bytes(&source->unsent);
    if (bytes == 0 && source->fd >= 0) break;
    if (bytes == 0) bytes = source->unsent.length;
    channel_send_bytes(&self->daemon, source->kind, self->rank, queue_front(&source->unsent),
                       bytes);
    queue_pop(&source->unsent, bytes);
  }
}

static void terminate_program(rank_wrapper *self) {
  if (self->is_terminating) return;
  self->is_terminating = true;
  self->seconds_until_kill = KILL_DELAY_SECONDS;
  if (self->child <= 0) return;
  kill(-self->child, SIGTERM);
  kill(-self->child, SIGCONT);
}

/* A second SIGTERM would interrupt the handler of the first. So SIGTERM is passed on only after a
 * moment, in which the wrapper may learn that the program has had one. */
static void pass_signal_on(rank_wrapper *self, int number) {
  self->is_job_stopping |= number != SIGUSR2;
  if (number == SIGTERM) /* a tick is added, because the next lap includes this poll */
    self->seconds_until_sigterm = sigterm_spread_seconds + TICK_MS / 1000.0;
  else if (self->child > 0)
    kill(number == SIGKILL ? -self->child : self->child, number);
}

/* mpirun, the wrapper's parent, sends SIGTERM to end the job. Anyone else who signals the wrapper
 * is signalling every process, and so the program too. */
static void handle_signals(rank_wrapper *self) {
  bool is_from_mpirun = false;
  for (int number = 0; (number = process_next_signal(self->signal_fd, &is_from_mpirun));)
    if (number == SIGTERM && !is_from_mpirun)
      self->is_job_stopping = self->program_got_sigterm = true;
    else if (number != SIGCHLD && number != SIGUSR1 && number != SIGUSR2)
      terminate_program(self);
}

/* Returns false if the poll timed out. */
static bool poll_once(rank_wrapper *self) {
  channel_write(&self->daemon);
  struct pollfd fds[] = {{self->streams[0].fd, POLLIN, 0},
                         {self->streams[1].fd, POLLIN, 0},
                         {self->is_daemon_closed ? -1 : self->daemon.read_fd, POLLIN, 0},
                         {self->signal_fd, POLLIN, 0}};
  /* A spare is the daemon's child, so once the daemon has gone only polling finds its end. */
  bool awaits_spare = self->spare && self->child && self->is_daemon_closed;
  int events = poll(fds, 4, awaits_spare ? 10 : TICK_MS);
  for (int i = 0; i < 2; i++)
    if (fds[i].revents) forward_lines(self, &self->streams[i]);
  if (fds[2].revents && !channel_read(&self->daemon)) self->is_daemon_closed = true;
  for (message msg; channel_next_message(&self->daemon, &msg);) {
    if (msg.kind == MSG_SIGNAL) pass_signal_on(self, msg.number);
    if (msg.kind == MSG_SPARE_EXITED && msg.number == self->spare)
      self->spare_status = (int)strtol(msg.text, NULL, 10);
  }
  if (self->is_daemon_closed) terminate_program(self);
  handle_signals(self);
  return events > 0;
}

static void report_if_stopped(rank_wrapper *self, double seconds) {
  if ((self->seconds_since_check += seconds) < 0.5) return;
  self->stopped_seconds =
      process_is_stopped(self->child) ? self->stopped_seconds + self->seconds_since_check : 0;
  self->seconds_since_check = 0;
  if (self->stopped_seconds >= self->host_timeout_seconds)
    channel_send(&self->daemon, MSG_RANK_IS_STOPPED, self->rank, "");
}

static int wait_for_program(rank_wrapper *self) {
  for (stopwatch watch = stopwatch_start();;) {
    double seconds = unsuspended_lap(&watch);
    self->seconds_until_kill -= seconds;
    self->seconds_until_sigterm -= seconds;
    if (self->seconds_until_kill < 0) kill(self->child, SIGKILL);
    if (self->seconds_until_sigterm < 0 && !self->program_got_sigterm) {
      self->program_got_sigterm = true;
      kill(self->child, SIGTERM);
    }
    report_if_stopped(self, seconds);
    poll_once(self);
    if (self->spare_status >= 0) return self->spare_status;
    if (self->spare && self->is_daemon_closed && !process_is_alive(self->spare)) return SIGKILL;
    int status = 0;
    if (process_reap(self->child, &status)) return status;
  }
}

static bool has_open_stream(const rank_wrapper *self) {
  return self->streams[0].fd >= 0 || self->streams[1].fd >= 0;
}

/* A filter such as tee may still be writing the program's last lines. A killed program's own
 * children hold its streams too, so that wait is kept short. */
static void collect_last_lines(rank_wrapper *self, double limit) {
  stopwatch watch = stopwatch_start();
  for (double seconds = 0; has_open_stream(self) && seconds < limit;
       seconds += unsuspended_lap(&watch))
    poll_once(self);
  if (self->spare) kill(-self->spare, SIGKILL);
  process_kill_descendants();
  while (has_open_stream(self) && poll_once(self)) continue;
}

/* mpirun ends the job when a wrapper exits with a failure. Before that, the supervisor must have
 * reported the failure, and the other ranks of a job that is stopping must have saved. */
static void delay_exit(rank_wrapper *self, int status) {
  double seconds = status == 0 ? 0 : KILL_DELAY_SECONDS;
  for (stopwatch watch = stopwatch_start();
       !self->is_terminating && (seconds > 0 || self->is_job_stopping);
       seconds -= unsuspended_lap(&watch))
    poll_once(self);
}

int rank_wrapper_main(char *own_name) {
  static rank_wrapper self = {.streams = {{.kind = MSG_STDOUT}, {.kind = MSG_STDERR}},
                              .spare_status = -1,
                              .seconds_until_sigterm = INFINITY,
                              .seconds_until_kill = INFINITY};
  /* Under this name `pkill halayrun` spares the wrapper, as it does the program. */
  strncpy(own_name, "halay-rank", strlen(own_name));
  prctl(PR_SET_NAME, own_name);
  self.rank = mpi_env_number("OMPI_COMM_WORLD_RANK", "PMI_RANK");
  self.daemon.read_fd = self.daemon.write_fd = local_socket_connect(HOST_DAEMON_SOCKET_ENV);
  unsetenv(SUPERVISOR_SOCKET_ENV);
  if (!register_rank(&self)) return EXIT_FAILURE;
  self.signal_fd = process_become_subreaper();
  start_program(&self);
  int status = wait_for_program(&self);
  self.child = 0;
  /* A rank that was terminated after another rank's failure must not be reported as the cause. */
  bool was_terminated = self.is_terminating && WIFSIGNALED(status);
  bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
  collect_last_lines(&self, was_killed ? 0.1 : 1);
  /* If every process is getting SIGTERM, the supervisor must hear of that before this exit. */
  if (status != 0 && !was_killed) poll(NULL, 0, (int)(1000 * sigterm_spread_seconds));
  char text[16];
  snprintf(text, sizeof text, "%d", status);
  if (!was_terminated) channel_send(&self.daemon, MSG_RANK_EXITED, self.rank, text);
  channel_write(&self.daemon);
  delay_exit(&self, status);
  return exit_code_of(status);
}
