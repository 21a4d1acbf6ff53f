/* A host that takes part in the job, with the supervisor's connection to its host daemon. */
#pragma once

#include "core/os/host_identity.h"
#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/hosts/host_list.h"
#include "launch/hosts/topology.h"
#include "launch/options/options.h"

typedef enum host_state { HOST_CONNECTING, HOST_READY, HOST_CLOSED } host_state;

typedef enum snapshot_stage { WHOLE_SNAPSHOT, NEW_SNAPSHOT, SNAPSHOT_STAGES } snapshot_stage;
typedef enum part_state { PART_ABSENT, PART_ARRIVING, PART_HELD } part_state;

typedef struct job_host {
  host_spec spec; /* its slots become 0 when the discovery script leaves it out */
  host_state state;
  pid_t shell; /* ssh, srun or the daemon itself; 0 once that has been reaped */
  channel daemon, shell_stderr, ssh_shim;
  double silent_seconds;
  char last_shell_error[512]; /* from ssh or srun; reported if the connection fails */

  host_resources resources;
  char socket_name[NAME_BYTES], identity[IDENTITY_BYTES];
  bool is_local; /* the supervisor runs on this host */

  char endpoint[320]; /* where the daemon serves its snapshots */

  int ranks, started_ranks;
  bool is_ending_attempt;
  bool is_leaving;  /* the host is to leave the job, although it is listed */
  double usable_at; /* when its cool-down ends */
  int failures;

  bool wrote_part;                           /* of the whole snapshot */
  uint8_t parts[SNAPSHOT_STAGES][MAX_HOSTS]; /* the part_state of each part, on this host */
} job_host;

bool is_reached_by_srun(const options *opts, const host_spec *target);
/* Adds the command that starts the host daemon: directly, through ssh, or through srun. */
void host_daemon_command(const options *opts, const host_spec *target, strlist *command);

/* Makes a zeroed struct a host that is not connected. */
void job_host_init(job_host *self);
/* Runs the host daemon's command, and queues the environment and the program for the daemon. */
void job_host_connect(job_host *self, const strlist *command, const options *opts);
/* Parses and checks the text of MSG_HOST_READY. */
bool job_host_mark_ready(job_host *self, const options *opts, char *report);
void job_host_close(job_host *self);
/* Leaves a failed host out: until the next attempt, or in an elastic job for twice as long as the
 * time before. */
void job_host_cool_down(job_host *self, const options *opts, double now);

/* Returns the name under which mpirun knows the host. */
const char *job_host_mpi_name(const job_host *self);
