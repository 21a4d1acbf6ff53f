/* Finding the mpirun that belongs to the library's MPI, and speaking its dialect. */
#ifndef HALAY_LAUNCH_MPIRUN_H
#define HALAY_LAUNCH_MPIRUN_H

#include "launch/options.h"

#include <limits.h>

typedef enum mpi_dialect { OPEN_MPI_4, OPEN_MPI_5, HYDRA } mpi_dialect;

typedef struct mpirun {
  char path[PATH_MAX];
  mpi_dialect dialect;
} mpirun;

typedef struct mpi_layout {
  words hosts; /* NAME:RANKS */
  int ranks;
  bool is_crowded; /* some host has more ranks than CPUs */
  const char *job_name;
} mpi_layout;

/* Such as "Open MPI v4.1.4". */
const char *mpi_library_version(void);

/* Only checks `chosen`, unless that is NULL. */
bool mpirun_find(const char *chosen, mpirun *result);

/* Refuses values that mpirun would let a remote shell expand. */
bool mpirun_check_values(const options *given);

void mpirun_command(const mpirun *self, const options *given, const mpi_layout *layout,
                    words *command);

/* Whether mpirun has started this process as its remote shell. */
bool is_started_as_agent(void);

#endif
