/* A host that takes part in an attempt, with the supervisor's connection to its host daemon. */
#pragma once

#include "core/os/host_identity.h"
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
  char last_shell_error[512]; /* from ssh or srun; reported if the connection fails */

  host_resources resources;
  char socket_name[NAME_BYTES], identity[IDENTITY_BYTES];
  bool is_local; /* the supervisor runs on this host */

  int ranks, started_ranks;
} job_host;

bool is_reached_by_srun(const options *opts, const host_spec *target);
/* Adds the command that starts the host daemon: directly, through ssh, or through srun. */
void host_daemon_command(const options *opts, const host_spec *target, strlist *command);

/* Runs the host daemon's command, and queues the environment and the program for the daemon. */
void job_host_connect(job_host *self, const strlist *command, const options *opts,
                      const char *session_name);
/* Parses and checks the text of MSG_HOST_READY. */
bool job_host_mark_ready(job_host *self, const options *opts, char *report);
void job_host_close(job_host *self);

/* Returns the name under which mpirun knows the host. */
const char *job_host_mpi_name(const job_host *self);
