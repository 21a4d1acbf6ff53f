/* A folder in /dev/shm for MPI's own files, which a killed mpirun would leave behind. */
#ifndef HALAY_LAUNCH_SCRATCH_H
#define HALAY_LAUNCH_SCRATCH_H

#include <stdbool.h>

#define SCRATCH_HOME "/dev/shm/"

/* The folder may exist already, if it is this user's. */
bool scratch_make(const char *job_name);
void scratch_remove(const char *job_name);

#endif
