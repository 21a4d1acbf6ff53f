/* A directory in /dev/shm for MPI's files, so that halayrun can remove them if mpirun is killed. */
#pragma once

#include <stdbool.h>

#define SHM_DIR "/dev/shm/"

/* The directory may exist already, provided that this user owns it. */
bool session_dir_create(const char *session_name);
void session_dir_remove(const char *session_name);
