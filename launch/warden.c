/* What mpirun starts as a rank: binds, runs the program, and reports its lines and its end. */
#include "cli/outcome.h"
#include "launch/channel.h"
#include "launch/local_socket.h"
#include "launch/machine.h"
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/words.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

enum { LONGEST_LINE_BYTES = 1 << 16 };

typedef struct stream {
  message_kind kind;
  int file;
  queue unsent;
} stream;

typedef struct warden {
  int rank, signals;
  channel keeper;
  words program;
  pid_t child;
  stream streams[2];
  bool is_keeper_done, is_told_to_end;
  double seconds_left;
} warden;

static int number_from(const char *open_mpi_variable, const char *mpich_variable) {
  const char *text = getenv(open_mpi_variable);
  if (!text) text = getenv(mpich_variable);
  if (text) return (int)strtol(text, NULL, 10);
  halay_fail(HALAY_ERROR_ORDER, "mpirun set neither %s nor %s", open_mpi_variable, mpich_variable);
  give_up();
}

static bool get_briefed(warden *self) {
  char size[16];
  snprintf(size, sizeof size, "%d", number_from("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"));
  channel_send(&self->keeper, HELLO, number_from("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
               size);
  while (channel_write(&self->keeper) && channel_read(&self->keeper))
    for (message order; channel_take(&self->keeper, &order);) {
      if (order.kind == ARGUMENT) words_add(&self->program, "%s", order.text);
      if (order.kind != GO) continue;
      if (*order.text && !bind_to_cpus(order.text))
        fprintf(stderr, "halayrun: rank %d runs unbound: %s\n", self->rank, halay_last_error());
      return true;
    }
  return false;
}

/* As under mpirun, stdout is a terminal, so that programs write each line at once. */
static bool open_terminal(int *ours, int *theirs) {
  *ours = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK);
  if (*ours < 0) return false;
  const char *path = grantpt(*ours) == 0 && unlockpt(*ours) == 0 ? ptsname(*ours) : NULL;
  *theirs = path ? open(path, O_RDWR | O_NOCTTY | O_CLOEXEC) : -1;
  struct termios modes;
  if (*theirs < 0 || tcgetattr(*theirs, &modes) != 0) {
    close(*ours);
    return false;
  }
  cfmakeraw(&modes);
  tcsetattr(*theirs, TCSANOW, &modes);
  return true;
}

static bool is_on_path(const char *name) {
  words folders = {0};
  words_add_path(&folders);
  bool is_found = false;
  for (size_t i = 0; i < folders.count && !is_found; i++) {
    char *path = text_of("%s/%s", folders.items[i], name);
    is_found = access(path, X_OK) == 0;
    free(path);
  }
  words_clear(&folders);
  return is_found;
}

/* As under mpirun, a bare name that is not on the PATH may be in the working folder. */
static void locate_program(char **name) {
  if (strchr(*name, '/') || access(*name, X_OK) != 0 || is_on_path(*name)) return;
  char *here = text_of("./%s", *name);
  free(*name);
  *name = here;
}

static void start_program(warden *self) {
  int output = -1;
  int errors = -1;
  if (!open_terminal(&self->streams[0].file, &output))
    pipe_from_child(&self->streams[0].file, &output);
  pipe_from_child(&self->streams[1].file, &errors);
  locate_program(&self->program.items[0]);
  self->child = process_start(self->program.items, STDIN_FILENO, output, errors);
  close(output);
  close(errors);
  char *cpus = bound_cpus();
  char *news = text_of("%d %s", self->child, cpus);
  channel_send(&self->keeper, STARTED, self->rank, news);
  free(news);
  free(cpus);
}

/* With its ending, which for a progress bar is '\r'; 0 if it has none yet. */
static size_t first_line_bytes(const queue *text) {
  const char *front = queue_front(text);
  for (size_t i = 0; i < text->length; i++)
    if (front[i] == '\n' || i + 1 == LONGEST_LINE_BYTES ||
        (front[i] == '\r' && i + 1 < text->length && front[i + 1] != '\n'))
      return i + 1;
  return 0;
}

static void relay(warden *self, stream *from) {
  if (!queue_read(&from->unsent, from->file)) {
    close(from->file);
    from->file = -1;
  }
  while (from->unsent.length > 0) {
    size_t bytes = first_line_bytes(&from->unsent);
    if (bytes == 0 && from->file >= 0) break;
    if (bytes == 0) bytes = from->unsent.length;
    channel_send_bytes(&self->keeper, from->kind, self->rank, queue_front(&from->unsent), bytes);
    queue_pop(&from->unsent, bytes);
  }
}

static void end_soon(warden *self) {
  if (self->is_told_to_end) return;
  self->is_told_to_end = true;
  self->seconds_left = LAST_WORDS_SECONDS;
  if (self->child <= 0) return;
  kill(-self->child, SIGTERM);
  kill(-self->child, SIGCONT);
}

/* False if nothing happened. */
static bool serve(warden *self) {
  channel_write(&self->keeper);
  struct pollfd files[] = {{self->streams[0].file, POLLIN, 0},
                           {self->streams[1].file, POLLIN, 0},
                           {self->is_keeper_done ? -1 : self->keeper.from, POLLIN, 0},
                           {self->signals, POLLIN, 0}};
  int events = poll(files, 4, TICK_MS);
  for (int i = 0; i < 2; i++)
    if (files[i].revents) relay(self, &self->streams[i]);
  if (files[2].revents && !channel_read(&self->keeper)) self->is_keeper_done = true;
  if (self->is_keeper_done) end_soon(self);
  /* SIGUSR1 and SIGUSR2 reach the program from the keeper. */
  for (int number = 0; (number = process_take_signal(self->signals));)
    if (number != SIGCHLD && number != SIGUSR1 && number != SIGUSR2) end_soon(self);
  return events > 0;
}

static int wait_for_program(warden *self) {
  for (stopwatch watch = stopwatch_start();;) {
    serve(self);
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
      if (ended == self->child) return status;
    self->seconds_left -= seconds_awake(&watch);
    if (self->seconds_left < 0) kill(self->child, SIGKILL);
  }
}

static bool has_open_stream(const warden *self) {
  return self->streams[0].file >= 0 || self->streams[1].file >= 0;
}

/* A filter such as tee may still be writing the program's last lines. */
static void collect_last_lines(warden *self) {
  stopwatch watch = stopwatch_start();
  for (double seconds = 0; has_open_stream(self) && seconds < 1; seconds += seconds_awake(&watch))
    serve(self);
  process_end_descendants();
  while (has_open_stream(self) && serve(self)) continue;
}

int warden_main(void) {
  static warden self = {.streams = {{.kind = OUTPUT}, {.kind = ERRORS}}, .seconds_left = INFINITY};
  self.rank = number_from("OMPI_COMM_WORLD_RANK", "PMI_RANK");
  self.keeper.from = self.keeper.to = local_socket_connect(KEEPER_VARIABLE);
  unsetenv(KEEPER_VARIABLE);
  unsetenv(LAUNCHER_VARIABLE);
  if (!get_briefed(&self)) return EXIT_FAILURE;
  self.signals = process_supervise();
  start_program(&self);
  int status = wait_for_program(&self);
  self.child = 0;
  /* A rank that was ended for another's failure is not the one to blame. */
  bool is_victim = self.is_told_to_end && WIFSIGNALED(status);
  collect_last_lines(&self);
  char text[16];
  snprintf(text, sizeof text, "%d", status);
  if (!is_victim) channel_send(&self.keeper, ENDED, self.rank, text);
  channel_write(&self.keeper);
  /* The launcher should hear of a failure before mpirun does, and end the job in its own words. */
  if (status != 0 && !self.is_told_to_end)
    poll(&(struct pollfd){self.keeper.from, POLLIN, 0}, 1, 1000 * LAST_WORDS_SECONDS);
  return exit_code_of(status);
}
