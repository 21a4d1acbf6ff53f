#include "core/os/machine.h"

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

/* Finds the path of this process's control group. `controller` is one of cgroup v1, or "" for
 * cgroup v2. The root's path is "". A line of the file looks like "4:cpu,cpuacct:/slurm/job_7". */
static void find_group(const char *controller, char group[PATH_MAX]) {
  char line[PATH_MAX];
  group[0] = '\0';
  FILE *file = fopen("/proc/self/cgroup", "re");
  if (!file) return;
  while (fgets(line, sizeof line, file)) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":");
    while (rest && controllers)
      if (strcmp(strsep(&controllers, ","), controller) == 0 && rest[0] == '/' && rest[1] != '\n')
        snprintf(group, PATH_MAX, "%.*s", (int)strcspn(rest, "\n"), rest);
  }
  fclose(file);
}

static FILE *open_in_group(const char *controller, const char *group, const char *name) {
  char path[PATH_MAX + 128];
  snprintf(path, sizeof path, "/sys/fs/cgroup/%s%s/%s", controller, group, name);
  return fopen(path, "re");
}

/* A file holds a number, or a quota and its period. A missing file, "max" and -1 are no limit. */
static double read_limit(const char *controller, const char *group, const char *name) {
  char text[64];
  FILE *file = open_in_group(controller, group, name);
  if (!file) return INFINITY;
  char *rest = text;
  double amount = fgets(text, sizeof text, file) ? strtod(text, &rest) : 0;
  fclose(file);
  return rest == text || amount < 0 ? INFINITY : amount / fmax(strtod(rest, NULL), 1);
}

/* Returns the lowest limit of this process's control group and its ancestors. `period_name` is the
 * file with the quota's period, or NULL if the period has no file of its own. */
static double limit_of_group(const char *controller, const char *name, const char *period_name) {
  char path[PATH_MAX];
  find_group(controller, path);
  /* A container may be told the host's path, although its own group is mounted as the root. So
   * leading folders are dropped until the rest exists. */
  char *group = path;
  FILE *folder = NULL;
  while (*group && !(folder = open_in_group(controller, group, ".")))
    group = strchrnul(group + 1, '/');
  if (folder) fclose(folder);
  double least = INFINITY;
  for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
    *end = '\0';
    double limit = read_limit(controller, group, name);
    if (period_name && isfinite(limit)) limit /= read_limit(controller, group, period_name);
    least = fmin(least, limit);
  }
  return least;
}

double machine_cpu_quota(void) {
  return fmin(limit_of_group("", "cpu.max", NULL),
              limit_of_group("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"));
}

double machine_memory_bytes(void) {
  struct sysinfo info;
  if (sysinfo(&info) != 0) return INFINITY;
  double memory = fmin(limit_of_group("", "memory.max", NULL),
                       limit_of_group("memory", "memory.limit_in_bytes", NULL));
  memory = fmin(memory, (double)info.totalram * info.mem_unit);
  if (info.totalswap == 0) return memory;
  double swap =
      fmin((double)info.totalswap * info.mem_unit, limit_of_group("", "memory.swap.max", NULL));
  /* cgroup v1 limits the sum, and not the swap itself. */
  return fmin(memory + swap, limit_of_group("memory", "memory.memsw.limit_in_bytes", NULL));
}

/* Linux 6.12 and later take the runtime as the thread's time slice. Earlier kernels ignore it. */
void machine_shorten_time_slice(void) {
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
