/* halayrun is one program in several roles:
 *
 *   supervisor --ssh or srun--> host daemon, one on each host --> MPI's daemon --> rank wrapper -->
 * program
 *       `--> mpirun reaper --> mpirun --> ssh shim, which hands the daemon's command back to the
 * supervisor
 *
 * So the program, its environment, output, signals and status all travel on halayrun's own
 * connection, the same way under every MPI, and each side notices when that falls silent. On the
 * supervisor's own host, mpirun starts the rank wrappers itself. */
#ifndef HALAY_LAUNCH_MODES_H
#define HALAY_LAUNCH_MODES_H

#define AS_HOST_DAEMON "--as-host-daemon"
#define AS_RANK_WRAPPER "--as-rank-wrapper"
#define AS_MPIRUN_REAPER "--as-mpirun-reaper"
#define AS_DOCTOR "--as-doctor"

/* The names of sockets, for the ssh shim and the rank wrappers. */
#define SUPERVISOR_SOCKET_ENV "HALAYRUN_SUPERVISOR_SOCKET"
#define HOST_DAEMON_SOCKET_ENV "HALAYRUN_HOST_DAEMON_SOCKET"

/* How long a program has between SIGTERM and SIGKILL when its job ends. */
enum { KILL_DELAY_SECONDS = 2 };

int host_daemon_main(void);
int rank_wrapper_main(void);
int mpirun_reaper_main(const char *session_name, char **command);
int ssh_shim_main(char **argv);
int doctor_main(void);

#endif
