#pragma once

#include "bench/c/timing.h"

/* Collective. Adds Halay's step on CPUs, and the baselines that suit the configuration. */
void add_cpu_variants(const step_config *config, timing *times);
