/* What this process may use of the machine. */
#ifndef HALAY_CORE_OS_MACHINE_H
#define HALAY_CORE_OS_MACHINE_H

#include <sched.h>
#include <stddef.h>

/* The CPUs this thread may run on. */
void machine_affinity(cpu_set_t *cpus);

/* How many CPUs' worth of time the container allows; infinity if it sets no limit. */
double machine_cpu_quota(void);

/* Asks that this thread run soon after it wakes, though for no greater share of the time. */
void machine_ask_for_short_turns(void);

/* Memory and swap together, or what a container or a scheduler allows. */
double machine_memory_bytes(void);

#endif
