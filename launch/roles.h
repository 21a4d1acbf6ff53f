/* halayrun is one program in several roles:
 *
 *   launcher --ssh or srun--> keeper, one on each host --> MPI's daemon --> warden --> program
 *       `--> guard --> mpirun --> agent, which hands the daemon's command back to the launcher
 *
 * So the program, its environment, output, signals and status all travel on halayrun's own
 * connection, the same way under every MPI, and each side notices when that falls silent. On the
 * launcher's own host, mpirun starts the wardens itself. */
#ifndef HALAY_LAUNCH_ROLES_H
#define HALAY_LAUNCH_ROLES_H

#define AS_KEEPER "--as-keeper"
#define AS_WARDEN "--as-warden"
#define AS_GUARD "--as-guard"
#define AS_DOCTOR "--as-doctor"

/* The names of sockets, for the agent and the wardens. */
#define LAUNCHER_VARIABLE "HALAYRUN_LAUNCHER"
#define KEEPER_VARIABLE "HALAYRUN_KEEPER"

/* How long a program has between SIGTERM and SIGKILL when its job ends. */
enum { LAST_WORDS_SECONDS = 2 };

int keeper_main(void);
int warden_main(void);
int guard_main(const char *job_name, char **command);
int agent_main(char **argv);
int doctor_main(void);

#endif
