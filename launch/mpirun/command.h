/* Builds mpirun's command line for Open MPI 4, Open MPI 5 or MPICH's Hydra. */
#pragma once

#include "launch/mpirun/mpirun.h"
#include "launch/options/options.h"

typedef struct mpi_layout {
  strlist hosts; /* NAME:RANKS */
  int ranks;
  bool is_oversubscribed; /* some host has more ranks than CPUs */
  const char *session_name;
} mpi_layout;

/* Refuses values that mpirun would let a remote shell expand. */
bool mpirun_check_shell_safety(const options *opts);
void mpirun_command(const mpirun *self, const options *opts, const mpi_layout *layout,
                    strlist *command);
