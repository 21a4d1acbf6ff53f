/* Finds the mpirun that belongs to the MPI that the library has loaded. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef enum mpi_flavor { OPEN_MPI_4, OPEN_MPI_5, HYDRA } mpi_flavor;

typedef struct mpirun {
  char path[PATH_MAX];
  mpi_flavor flavor;
} mpirun;

/* Returns a text such as "Open MPI v4.1.4". */
const char *mpi_library_version(void);
/* If `chosen` is not NULL, only that path is tried. */
bool mpirun_find(const char *chosen, mpirun *result);
