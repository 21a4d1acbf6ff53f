/* The reaper is mpirun's parent, and reports its exit. When the supervisor closes the reaper's
 * stdout, or dies, the reaper kills all that mpirun has started, and removes the session directory.
 */
#pragma once

#define AS_MPIRUN_REAPER "--as-mpirun-reaper"

int mpirun_reaper_main(const char *session_name, char **command);
