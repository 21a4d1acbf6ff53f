/* The flags that show something and start no job. */
#ifndef HALAY_LAUNCH_PREVIEWS_H
#define HALAY_LAUNCH_PREVIEWS_H

#include "launch/job.h"

bool print_dry_run(const launcher *self);
bool print_build(const launcher *self);

#endif
