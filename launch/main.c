/* halayrun starts a job through mpirun, watches it, and restarts it. The one executable runs as
 * supervisor (which the user starts), host daemon, rank wrapper, reaper and ssh shim:
 *
 *   supervisor --ssh or srun--> host daemon --> MPI's daemon --> rank wrapper --> PROGRAM
 *       `--> reaper --> mpirun --> ssh shim, which hands its command to the supervisor
 *
 * The program's arguments, environment, output, signals and exit status thus travel on halayrun's
 * own connections, the same way under every MPI, and heartbeats tell each end when the other is
 * lost. On the supervisor's own host, mpirun starts the rank wrappers itself. A restart keeps the
 * host daemons, which hold the snapshots, and replaces mpirun and everything that it started. */
#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/doctor/check_build.h"
#include "launch/doctor/doctor.h"
#include "launch/host_daemon/host_daemon.h"
#include "launch/mpirun/reaper.h"
#include "launch/mpirun/ssh_shim.h"
#include "launch/rank_wrapper/rank_wrapper.h"
#include "launch/supervisor/dry_run.h"
#include "launch/supervisor/supervisor.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* If stdin, stdout or stderr were closed, a pipe would take its number. */
static void open_standard_fds(void) {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) die_errno("open /dev/null");
}

int main(int argc, char **argv) {
  open_standard_fds();
  if (is_started_as_ssh_shim()) return ssh_shim_main(argv);
  if (argc == 2 && strcmp(argv[1], AS_HOST_DAEMON) == 0) return host_daemon_main();
  if (argc == 2 && strcmp(argv[1], AS_RANK_WRAPPER) == 0) return rank_wrapper_main(argv[0]);
  if (argc == 2 && strcmp(argv[1], AS_DOCTOR) == 0) return doctor_main();
  if (argc > 3 && strcmp(argv[1], AS_MPIRUN_REAPER) == 0)
    return mpirun_reaper_main(argv[2], argv + 3);
  static job self;
  if (!job_prepare(&self, argv)) exit_with_error();
  if (!self.opts.checks_build && !self.opts.is_dry_run) return supervisor_run(&self);
  if (!(self.opts.checks_build ? print_check_build(&self.mpi) : print_dry_run(&self)))
    exit_with_error();
  return EXIT_SUCCESS;
}
