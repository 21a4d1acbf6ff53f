/* Watches the ranks start MPI. MPI_Init waits for every rank with no deadline, and cannot say which
 * one it lacks, so the ranks leave their warnings and their deadline to the supervisor. */
#pragma once

#include "launch/supervisor/attempt.h"

/* Takes MSG_RANK_STARTS_MPI or MSG_RANK_HAS_STARTED_MPI. */
void mpi_start_note(attempt *self, const message *msg);
/* Warns of a rank that keeps the others waiting, or fails the attempt. */
void mpi_start_check(attempt *self);
/* Fails the attempt if the others wait for a rank that has exited. Open MPI may end such a job
 * before mpi_start_check does, so the supervisor also calls this when mpirun has failed. */
void mpi_start_fail_if_rank_exited(attempt *self);
