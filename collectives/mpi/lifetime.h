/* MPI starts and ends once per process, so this is the library's only process-wide state. */
#ifndef HALAY_COLLECTIVES_MPI_LIFETIME_H
#define HALAY_COLLECTIVES_MPI_LIFETIME_H

#include "core/status.h"

#include <stdbool.h>

/* If this starts MPI, it is finalized at exit, provided that every hold has been let go. A process
 * that exits in mid-job thus skips MPI_Finalize, and the launcher ends the job. */
halay_status mpi_hold(bool may_start);
void mpi_let_go(void);

#endif
