/* What this process may use of the machine. */
#pragma once

#include <sched.h>

/* Gives the CPUs that this thread may run on. */
void machine_affinity(cpu_set_t *cpus);

/* Returns how many CPUs' worth of time the container allows, or infinity if it sets no limit. */
double machine_cpu_quota(void);

/* Asks for short time slices, so this thread runs soon after it wakes but gets no more CPU time. */
void machine_shorten_time_slice(void);

/* Returns memory plus swap, or less if a container or a scheduler sets a limit. */
double machine_memory_bytes(void);
