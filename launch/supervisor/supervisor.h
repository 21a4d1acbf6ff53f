/* The supervisor takes each attempt through its phases, and restarts a job that has failed. */
#ifndef HALAY_LAUNCH_SUPERVISOR_SUPERVISOR_H
#define HALAY_LAUNCH_SUPERVISOR_SUPERVISOR_H

#include "launch/supervisor/job.h"

/* Returns halayrun's exit status. */
int supervisor_run(job *self);

#endif
