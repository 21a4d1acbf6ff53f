#ifndef HALAY_RUNTIME_OPTIMIZERS_SCHEDULES_SCHEDULE_H
#define HALAY_RUNTIME_OPTIMIZERS_SCHEDULES_SCHEDULE_H

#include "core/status.h"

#include <halay/schedule.h>

/* Both pass NULL through. A shared schedule has one more owner, and is not wrapped again. */
halay_status schedule_copy(const halay_schedule *self, halay_schedule **copy);
halay_schedule *schedule_share(halay_schedule *self);

/* Fails unless the value is from `least` up to the greatest float32. */
halay_status schedule_check(const char *field, double value, double least);

#endif
