/* Makes a spare (host_daemon/spares.h) this rank's program, in place of a new process. */
#pragma once

#include <stdbool.h>

/* Sends the spare this process's stdin, the two output streams, MPICH's socket if there is one, and
 * then the environment. Returns false if the spare has ended. */
bool hand_over_to_spare(const char *socket_name, int output, int errors);
