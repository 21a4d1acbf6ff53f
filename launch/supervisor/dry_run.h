/* --dry-run prints the placement and the commands, and contacts no host. */
#ifndef HALAY_LAUNCH_SUPERVISOR_DRY_RUN_H
#define HALAY_LAUNCH_SUPERVISOR_DRY_RUN_H

#include "launch/supervisor/job.h"

bool print_dry_run(const job *self);

#endif
