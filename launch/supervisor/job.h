/* The job that the user asked for: the supervisor's state that lasts across restarts. */
#pragma once

#include "launch/hosts/host_list.h"
#include "launch/mpirun/mpirun.h"
#include "launch/supervisor/output.h"

typedef struct job {
  options opts;
  host_list hosts;
  mpirun mpi;
  output output;
  int signal_fd;
  bool is_stop_requested;
} job;

/* Parses the command line, and finds the hosts and mpirun. On failure, halay_last_error() has the
 * reason. */
bool job_prepare(job *self, char **argv);
