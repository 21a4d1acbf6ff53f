/* Builds a schedule from a halay_schedule_config, whose lengths are in epochs. */
#pragma once

#include <halay/schedule.h>

/* A number that was not given must be NaN in `config`. */
halay_status schedule_from_config(const halay_schedule_config *config, halay_schedule **schedule);
