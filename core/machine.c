#include "core/machine.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysinfo.h>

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
