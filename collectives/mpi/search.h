/* Chooses the process's MPI library, and loads it. */
#pragma once

#include "collectives/mpi/launcher.h"

/* Takes the MPI that the program has loaded, if that is running or suits the launcher, and
 * otherwise searches for one that does. `launcher` may be NULL. */
halay_status mpi_load_for_launcher(const mpi_launcher *launcher);
/* Loads an MPICH for the PMI server (pmi_server.h), whatever MPI the program has loaded. */
halay_status mpi_load_mpich(void);
/* Whether the MPI that Halay has loaded is the Python package's own. */
bool mpi_is_bundled(void);
/* Whether the program has started an MPI other than the one that Halay has loaded. */
bool mpi_is_another_running(void);
