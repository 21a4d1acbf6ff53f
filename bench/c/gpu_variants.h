#pragma once

#include "bench/c/timing.h"

/* Collective. Adds Halay's step on GPUs, a device copy of the model, and a bare ncclAllReduce. */
void add_gpu_variants(const step_config *config, timing *times);
