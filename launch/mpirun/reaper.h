/* The reaper is mpirun's parent. If the supervisor is killed, the reaper kills mpirun with its
 * descendants, and removes the session directory. */
#pragma once

#define AS_MPIRUN_REAPER "--as-mpirun-reaper"

int mpirun_reaper_main(const char *session_name, char **command);
