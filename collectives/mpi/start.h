/* Calls MPI_Init_thread, with a deadline, and undoes its side effects on the process. */
#pragma once

#include "collectives/mpi/launcher.h"
#include "collectives/mpi/start_waiter.h"

#include <halay/context.h>
#include <signal.h>

/* The program's signal handlers. UCX replaces some as it loads, and MPI others as it starts. */
typedef struct signal_handlers {
  struct sigaction actions[SIGSYS + 1];
} signal_handlers;

void signal_handlers_save(signal_handlers *self);
void signal_handlers_restore(const signal_handlers *self);

/* `launcher` may be NULL. After a failure, MPI may be stuck for good in the middle of starting. */
halay_status mpi_start_under_launcher(const mpi_launcher *launcher, start_waiter waiter);
halay_status mpi_start_with_allgather(const halay_options *options, start_waiter waiter);

/* MPICH removes its file in /dev/shm only as it finalizes, so a killed job would leave that behind.
 * Once MPI_Init has returned, every rank of the host has mapped the file. */
void unlink_mpich_shared_memory(void);
