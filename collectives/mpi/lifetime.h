/* MPI starts and ends once in a process, so its lifetime cannot hang off a context. */
#pragma once

#include "core/status.h"

#include <stdbool.h>

/* Counts one more user of MPI, and starts MPI if nobody has. An MPI that Halay started is finalized
 * at exit, but only if every user has released it. A process that exits in mid-job therefore skips
 * MPI_Finalize, and the launcher ends the job. */
halay_status mpi_acquire(bool may_start);
void mpi_release(void);

bool mpi_is_finalized(void);
/* Whether Halay's own threads may call MPI, which needs MPI_THREAD_MULTIPLE. */
bool mpi_allows_threads(void);
