/* Finds the mpirun to start a job with. Each rank then loads that mpirun's MPI library. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef enum mpi_flavor { OPEN_MPI_4, OPEN_MPI_5, HYDRA } mpi_flavor;

typedef struct mpirun {
  char path[PATH_MAX];
  mpi_flavor flavor;
  char version[64]; /* such as "Open MPI 4.1.4" */
} mpirun;

/* If `chosen` is not NULL, only that path is tried. */
bool mpirun_find(const char *chosen, mpirun *result);

/* Removes the variables that an MPI or torchrun has given to a job that halayrun runs within. */
void unset_outer_job_variables(void);
