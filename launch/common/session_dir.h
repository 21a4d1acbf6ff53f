/* A folder in /dev/shm for MPI's own files, which a killed mpirun would leave behind. */
#ifndef HALAY_LAUNCH_COMMON_SESSION_DIR_H
#define HALAY_LAUNCH_COMMON_SESSION_DIR_H

#include <stdbool.h>

#define SHM_DIR "/dev/shm/"

/* The folder may exist already, if it is this user's. */
bool session_dir_create(const char *session_name);
void session_dir_remove(const char *session_name);

#endif
