#pragma once

#include "core/status.h"

#include <halay/schedule.h>

/* Both give NULL for NULL. schedule_share adds a reference, and nothing may add a wrapper to a
 * shared schedule. */
halay_status schedule_copy(const halay_schedule *self, halay_schedule **copy);
halay_schedule *schedule_share(halay_schedule *self);

/* Fails unless the value lies between `least` and FLT_MAX. DBL_MIN stands for "above 0". */
halay_status schedule_check(const char *field, double value, double least);
