/* mpirun runs the shim in place of ssh. The shim passes mpirun's command to the supervisor, whose
 * host daemon runs it. Like ssh, the shim exits only when that command has ended. */
#pragma once

#include <stdbool.h>

/* This variable tells the shim the name of the supervisor's socket. */
#define SUPERVISOR_SOCKET_ENV "HALAYRUN_SUPERVISOR_SOCKET"

bool is_started_as_ssh_shim(void);
int ssh_shim_main(char **argv);
