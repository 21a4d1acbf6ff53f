/* The flags that show something and start no job. */
#ifndef HALAY_LAUNCH_SUPERVISOR_DRY_RUN_H
#define HALAY_LAUNCH_SUPERVISOR_DRY_RUN_H

#include "launch/supervisor/attempt.h"

bool print_dry_run(const job *self);
bool print_check_build(const job *self);

#endif
