/* Open MPI's parameters that a site or a user sets, and that overlap with halayrun's own work. They
 * may come from --mpi-args, from the environment or from Open MPI's files. */
#pragma once

#include "launch/mpirun/mpirun.h"
#include "launch/options/options.h"

/* halayrun reaches the hosts in mpirun's place, so it takes over mpirun's remote shell and that
 * shell's arguments. Open MPI refuses a list of interfaces to include together with one to exclude,
 * so --network-interface replaces the site's exclusions wherever it can. */
bool adopt_site_settings(const mpirun *mpi, options *opts, bool has_remote_hosts);
