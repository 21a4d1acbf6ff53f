/* MPI starts and ends once in a process, so its lifetime cannot hang off a context. */
#pragma once

#include "collectives/mpi/start_waiter.h"

#include <halay/context.h>

/* Counts one more user of MPI, and loads and starts MPI if nobody has. An MPI that Halay started
 * under its launcher is finalized at exit, but only if every user has released it. A process that
 * exits in mid-job therefore skips MPI_Finalize, and the launcher ends the job. */
halay_status mpi_acquire(const halay_options *given, start_waiter waiter);
void mpi_release(void);

/* ---- These need an earlier mpi_acquire. */

bool mpi_is_finalized(void);
/* Whether Halay's own threads may call MPI, which needs MPI_THREAD_MULTIPLE. */
bool mpi_allows_threads(void);
/* Returns a text such as "Open MPI v4.1.4". */
const char *mpi_version(void);
