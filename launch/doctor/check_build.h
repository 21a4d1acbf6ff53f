/* --check-build prints the libraries, devices and CPUs that Halay finds on this host. */
#ifndef HALAY_LAUNCH_DOCTOR_CHECK_BUILD_H
#define HALAY_LAUNCH_DOCTOR_CHECK_BUILD_H

#include "launch/mpirun/mpirun.h"

bool print_check_build(const mpirun *mpi);

#endif
