#include "launch/mpirun/reaper.h"

#include "launch/common/process.h"
#include "launch/common/session_dir.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int mpirun_reaper_main(const char *session_name, char **command) {
  int signal_fd = process_become_subreaper();
  pid_t mpirun = process_start(command, STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, CHILD_HELPER);
  /* Only the supervisor reads this stdout, so a poll error on it means that the supervisor died. */
  struct pollfd fds[] = {{signal_fd, POLLIN, 0}, {STDOUT_FILENO, 0, 0}};
  while (poll(fds, 2, -1) < 0 || !fds[1].revents) {
    while (process_next_signal(signal_fd, NULL)) continue;
    int status = 0;
    if (waitpid(mpirun, &status, WNOHANG) == mpirun) return exit_code_of(status);
  }
  process_kill_descendants();
  session_dir_remove(session_name);
  return EXIT_FAILURE;
}
