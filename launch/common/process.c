#include "launch/common/process.h"

#include "cli/errors.h"
#include "cli/print.h"
#include "core/os/processes.h"
#include "launch/common/queue.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_CAPTURE_BYTES = 1 << 27 };

void die_errno(const char *action) {
  halay_fail(HALAY_ERROR_RESOURCE, "cannot %s: %s", action, strerror(errno));
  exit_with_error();
}

int process_become_subreaper(void) {
  static const int wanted[] = {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
  sigset_t set;
  sigemptyset(&set);
  signal(SIGCHLD, SIG_DFL);
  for (size_t i = 0; i < sizeof wanted / sizeof wanted[0]; i++) {
    struct sigaction action;
    sigaction(wanted[i], NULL, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&set, wanted[i]); /* nohup's SIGHUP stays ignored */
  }
  signal(SIGPIPE, SIG_IGN);
  sigprocmask(SIG_BLOCK, &set, NULL);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  int signal_fd = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
  if (signal_fd < 0) die_errno("watch for signals");
  return signal_fd;
}

int process_next_signal(int signal_fd, bool *is_from_parent) {
  struct signalfd_siginfo info;
  if (read(signal_fd, &info, sizeof info) != sizeof info) return 0;
  if (is_from_parent) *is_from_parent = (pid_t)info.ssi_pid == getppid();
  return (int)info.ssi_signo;
}

pid_t process_start(char *const *argv, int input, int output, int errors, child_kind kind) {
  const int fds[] = {input, output, errors};
  pid_t parent = getpid();
  pid_t child = fork();
  if (child < 0) die_errno("start a process");
  if (child > 0) return child;
  setsid();
  prctl(PR_SET_PDEATHSIG, kind == CHILD_DETACHED ? 0 : SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  for (int i = 0; i < 3; i++) dup2(fds[i] >= 0 ? fds[i] : open("/dev/null", O_RDWR | O_CLOEXEC), i);
  sigset_t blocked;
  sigemptyset(&blocked);
  if (kind != CHILD_PROGRAM) sigaddset(&blocked, SIGTERM);
  signal(SIGPIPE, SIG_DFL);
  sigprocmask(SIG_SETMASK, &blocked, NULL);
  execvp(argv[0], argv);
  int cause = errno;
  bool lacks_interpreter = cause == ENOENT && strchr(argv[0], '/') && access(argv[0], X_OK) == 0;
  print_line(stderr, "cannot run %s: %s%s", argv[0],
             lacks_interpreter ? "its interpreter is missing, or its #! line ends with CRLF"
                               : strerror(cause),
             fnmatch("*.py", argv[0], 0) == 0 ? "; put python before a script" : "");
  _exit(cause == ENOENT ? 127 : 126);
}

pid_t process_fork(void) {
  pid_t parent = getpid();
  pid_t child = fork();
  if (child < 0) die_errno("start a process");
  if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
    _exit(EXIT_FAILURE);
  return child;
}

/* Returns whether there were any. */
static bool kill_children(const pid_t *kept, size_t count) {
  DIR *all = opendir("/proc");
  if (!all) return false;
  bool has_killed = false;
  for (struct dirent *entry = readdir(all); entry; entry = readdir(all)) {
    pid_t process = (pid_t)strtol(entry->d_name, NULL, 10);
    bool is_kept = process <= 0;
    for (size_t i = 0; i < count; i++) is_kept |= process == kept[i];
    if (is_kept || process_parent(process) != getpid()) continue;
    kill(process, SIGKILL);
    waitpid(process, NULL, WNOHANG);
    has_killed = true;
  }
  closedir(all);
  return has_killed;
}

/* This process is a subreaper, so killing its children makes their children its own. Only children
 * are signalled, because a child's pid cannot be reused before it is reaped. A process that is
 * stuck in a driver is left behind after the last round. */
void process_kill_descendants_but(const pid_t *kept, size_t count) {
  for (int round = 0; round < 300; round++) {
    bool has_children = waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;
    if (!has_children || !kill_children(kept, count)) return;
    usleep(10000);
  }
}

void process_kill_descendants(void) { process_kill_descendants_but(NULL, 0); }

void process_raise_open_file_limit(void) {
  const rlim_t enough = 1 << 16;
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= enough) return;
  limit.rlim_cur = limit.rlim_max < enough ? limit.rlim_max : enough;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void set_nonblocking(int fd) { fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK); }

static void make_pipe(int *reader, int *writer) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) die_errno("make a pipe");
  *reader = ends[0];
  *writer = ends[1];
}

void pipe_from_child(int *parent_end, int *child_end) {
  make_pipe(parent_end, child_end);
  set_nonblocking(*parent_end);
}

void pipe_to_child(int *parent_end, int *child_end) {
  make_pipe(child_end, parent_end);
  set_nonblocking(*parent_end);
}

char *process_capture(char *const *argv, int timeout_ms) {
  int parent_end = -1;
  int child_end = -1;
  pipe_from_child(&parent_end, &child_end);
  pid_t child = process_start(argv, -1, child_end, child_end, CHILD_HELPER);
  close(child_end);
  queue text = {0};
  while (text.length < MAX_CAPTURE_BYTES &&
         poll(&(struct pollfd){parent_end, POLLIN, 0}, 1, timeout_ms) > 0)
    if (!queue_read(&text, parent_end)) break;
  queue_push(&text, "", 1);
  close(parent_end);
  kill(child, SIGKILL);
  waitpid(child, NULL, 0);
  return text.memory;
}

bool process_reap(pid_t child, int *status) {
  for (pid_t reaped = 0; (reaped = waitpid(-1, status, WNOHANG)) > 0;)
    if (reaped == child) return true;
  return false;
}

int exit_code_of(int status) {
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

const char *describe_exit(int status) {
  static char text[128];
  if (WIFSIGNALED(status))
    snprintf(text, sizeof text, "was ended by signal %d (%s)", WTERMSIG(status),
             strsignal(WTERMSIG(status)));
  else
    snprintf(text, sizeof text, "exited with status %d", WEXITSTATUS(status));
  return text;
}

const char *own_path(void) {
  static char path[PATH_MAX];
  if (!path[0] && !realpath("/proc/self/exe", path)) die_errno("find halayrun's own file");
  return path;
}

double unsuspended_lap(stopwatch *watch) {
  double seconds = stopwatch_lap(watch);
  return seconds < 1 ? seconds : 1;
}
