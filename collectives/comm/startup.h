/* The part of halay_init that comes before there is any communicator. */
#pragma once

#include "collectives/comm/communicator.h"

/* As mpi_acquire, with the warnings and the deadline of `comm`, which needs only its settings. */
halay_status startup_acquire_mpi(communicator *comm, const halay_options *given);
/* Fails if MPI's rank and size are not those that the options or a launcher have promised. */
halay_status startup_check_world(const halay_options *given, int rank, int size);
