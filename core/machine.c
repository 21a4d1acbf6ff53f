#include "core/machine.h"

#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

void machine_affinity(cpu_set_t *cpus) {
  if (sched_getaffinity(0, sizeof *cpus, cpus) == 0) return;
  CPU_ZERO(cpus);
  for (int cpu = 0; cpu < get_nprocs() && cpu < CPU_SETSIZE; cpu++) CPU_SET(cpu, cpus);
}

/* The least that this process's control group, or one above it, allows. A limit is a number, or a
 * quota and its period; "max" and a missing file are none. */
static double limit_of_group(const char *name) {
  char group[PATH_MAX] = "";
  FILE *file = fopen("/proc/self/cgroup", "re");
  while (file && fgets(group, sizeof group, file) && strncmp(group, "0::/", 4) != 0) continue;
  if (file) fclose(file);
  if (strncmp(group, "0::/", 4) != 0) snprintf(group, sizeof group, "0::/");
  double least = INFINITY;
  for (char *end = strchrnul(group, '\n'); end; end = strrchr(group, '/')) {
    char text[PATH_MAX + 64];
    *end = '\0';
    snprintf(text, sizeof text, "/sys/fs/cgroup%s/%s", group + 3, name);
    file = fopen(text, "re");
    if (!file) continue;
    char *rest = text;
    double amount = fgets(text, sizeof text, file) ? strtod(text, &rest) : 0;
    if (rest != text) least = fmin(least, amount / fmax(strtod(rest, NULL), 1));
    fclose(file);
  }
  return least;
}

double machine_cpu_quota(void) { return limit_of_group("cpu.max"); }

double machine_memory_bytes(void) {
  struct sysinfo info;
  if (sysinfo(&info) != 0) return INFINITY;
  double memory = fmin((double)info.totalram * info.mem_unit, limit_of_group("memory.max"));
  /* In the first version of control groups, a container sees its own at the top. */
  memory = fmin(memory, limit_of_group("memory/memory.limit_in_bytes"));
  return memory + fmin((double)info.totalswap * info.mem_unit, limit_of_group("memory.swap.max"));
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
