/* Stands between the launcher and mpirun, to clear up on this host if the launcher is killed. */
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/scratch.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int guard_main(const char *job_name, char **command) {
  int signals = process_supervise();
  pid_t mpirun = process_start(command, STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO);
  /* Only the launcher reads stdout, so an error there means that it is gone. */
  struct pollfd files[] = {{signals, POLLIN, 0}, {STDOUT_FILENO, 0, 0}};
  while (poll(files, 2, -1) < 0 || !files[1].revents) {
    while (process_take_signal(signals)) continue;
    int status = 0;
    if (waitpid(mpirun, &status, WNOHANG) == mpirun) return exit_code_of(status);
  }
  process_end_descendants();
  scratch_remove(job_name);
  return EXIT_FAILURE;
}
