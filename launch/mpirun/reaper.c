#include "launch/mpirun/reaper.h"

#include "launch/common/channel.h"
#include "launch/common/process.h"
#include "launch/common/session_dir.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

int mpirun_reaper_main(const char *session_name, char **command) {
  int signal_fd = process_become_subreaper();
  pid_t mpirun = process_start(command, STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, CHILD_HELPER);
  /* Only the supervisor reads this stdout, so a poll error on it means that the attempt is over. */
  struct pollfd fds[] = {{signal_fd, POLLIN, 0}, {STDOUT_FILENO, 0, 0}};
  while (poll(fds, 2, -1) < 0 || !fds[1].revents) {
    while (process_next_signal(signal_fd, NULL)) continue;
    int status = 0;
    if (process_reap(mpirun, &status))
      printf("\n" MESSAGE_PREFIX "%c%d \n", MSG_MPIRUN_EXITED, status);
    fflush(stdout);
  }
  process_kill_descendants();
  session_dir_remove(session_name);
  return EXIT_FAILURE;
}
