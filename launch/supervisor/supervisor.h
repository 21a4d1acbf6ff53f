/* The supervisor takes each attempt through its phases, and restarts a job that has failed. */
#pragma once

#include "launch/supervisor/job.h"

/* Returns halayrun's exit status. */
int supervisor_run(job *self);
