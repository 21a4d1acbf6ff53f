#include "core/machine.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

void machine_affinity(cpu_set_t *cpus) {
  if (sched_getaffinity(0, sizeof *cpus, cpus) == 0) return;
  CPU_ZERO(cpus);
  for (int cpu = 0; cpu < get_nprocs() && cpu < CPU_SETSIZE; cpu++) CPU_SET(cpu, cpus);
}

double machine_cpu_quota(void) {
  char line[64] = ""; /* "QUOTA PERIOD", or "max PERIOD" */
  FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (!file) return INFINITY;
  if (!fgets(line, sizeof line, file)) line[0] = '\0';
  fclose(file);
  char *rest = NULL;
  long quota = strtol(line, &rest, 10);
  long period = strtol(rest, NULL, 10);
  return quota > 0 && period > 0 ? (double)quota / (double)period : INFINITY;
}

size_t machine_memory_bytes(void) {
  struct sysinfo info;
  return sysinfo(&info) == 0 ? (info.totalram + info.totalswap) * info.mem_unit : SIZE_MAX;
}

/* Linux 6.12 and later take this as the length of the thread's turns; earlier ones ignore it. */
void machine_ask_for_short_turns(void) {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_nanoseconds, deadline, period;
  } attributes = {0};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 ||
      attributes.policy != SCHED_OTHER)
    return;
  attributes.runtime_nanoseconds = 100000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}
