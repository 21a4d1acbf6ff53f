/* What the environment and /proc tell of the MPI launcher that started this process. */
#pragma once

#include "collectives/mpi/abi.h"

#include <limits.h>

typedef struct mpi_launcher {
  const char *rank_variable, *size_variable, *local_size_variable;
  mpi_abi abi; /* the ABI that this launcher needs */
} mpi_launcher;

/* Returns NULL if no launcher offers MPI its rank. */
const mpi_launcher *launcher_find(void);
bool launcher_has_one_host(const mpi_launcher *self);
/* Gives the folder that holds the launcher's bin/, if the launcher is an ancestor process. */
bool launcher_find_prefix(char prefix[PATH_MAX]);

/* For a process that MPI has as rank 0 of 1: fails if some launcher has started others too. */
halay_status launcher_check_alone(void);
