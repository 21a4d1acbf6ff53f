/* Finding the mpirun that belongs to the library's MPI, and speaking its dialect. */
#ifndef HALAY_LAUNCH_MPIRUN_MPIRUN_H
#define HALAY_LAUNCH_MPIRUN_MPIRUN_H

#include "launch/options/options.h"

#include <limits.h>

typedef enum mpi_flavor { OPEN_MPI_4, OPEN_MPI_5, HYDRA } mpi_flavor;

typedef struct mpirun {
  char path[PATH_MAX];
  mpi_flavor flavor;
} mpirun;

typedef struct mpi_layout {
  strlist hosts; /* NAME:RANKS */
  int ranks;
  bool is_oversubscribed; /* some host has more ranks than CPUs */
  const char *session_name;
} mpi_layout;

/* Such as "Open MPI v4.1.4". */
const char *mpi_library_version(void);

/* Only checks `chosen`, unless that is NULL. */
bool mpirun_find(const char *chosen, mpirun *result);

/* Refuses values that mpirun would let a remote shell expand. */
bool mpirun_check_shell_safety(const options *opts);

void mpirun_command(const mpirun *self, const options *opts, const mpi_layout *layout,
                    strlist *command);

/* Whether mpirun has started this process as its remote shell. */
bool is_started_as_ssh_shim(void);

#endif
