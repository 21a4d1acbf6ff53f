/* --check-build prints the libraries, devices and CPUs that Halay finds on this host. */
#pragma once

#include "launch/mpirun/mpirun.h"

bool print_check_build(const mpirun *mpi);
