/* The supervisor's end of its connection to one host's host daemon. */
#ifndef HALAY_LAUNCH_SUPERVISOR_JOB_HOST_H
#define HALAY_LAUNCH_SUPERVISOR_JOB_HOST_H

#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/hosts/host_list.h"
#include "launch/hosts/topology.h"
#include "launch/options/options.h"

typedef enum host_state { HOST_CONNECTING, HOST_READY, HOST_CLOSED } host_state;

typedef struct job_host {
  const host_spec *spec;
  host_state state;
  channel daemon, shell_stderr, ssh_shim;
  double silent_seconds;
  char last_shell_error[512]; /* the shell's, which become the reason once the host is GONE */

  host_resources resources;
  char socket_name[NAME_BYTES], identity[IDENTITY_BYTES];
  bool is_local; /* on the supervisor's own machine */

  int ranks, started_ranks;
} job_host;

bool is_reached_by_srun(const options *opts, const host_spec *target);
/* The command that starts a host's host daemon. */
void host_daemon_command(const options *opts, const host_spec *target, strlist *command);

/* Starts the host daemon, and queues all that it must know. */
void job_host_connect(job_host *self, const strlist *command, const options *opts,
                      const char *session_name);
/* Takes the text of a READY message. */
bool job_host_mark_ready(job_host *self, const options *opts, char *report);
void job_host_close(job_host *self);

/* What mpirun calls the host. */
const char *job_host_mpi_name(const job_host *self);

#endif
