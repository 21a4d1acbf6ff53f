/* --dry-run prints the placement and the commands, and contacts no host. */
#pragma once

#include "launch/supervisor/job.h"

bool print_dry_run(const job *self);
