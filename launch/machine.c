#include "launch/machine.h"

#include "cli/outcome.h"
#include "launch/words.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CPUS = 8192, SETS = MAX_CPUS / CPU_SETSIZE };

any_function find_function(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
  any_function function = NULL;
  if (handle) *(void **)&function = dlsym(handle, name);
  return function;
}

/* Only the driver knows which GPUs a rank will see, and in what order. */
static void find_gpus(machine *self) {
  static const char driver[] = "libcuda.so.1";
  int (*start)(unsigned) = (int (*)(unsigned))find_function(driver, "cuInit");
  int (*get)(int *, int) = (int (*)(int *, int))find_function(driver, "cuDeviceGet");
  int (*locate)(char *, int, int) =
      (int (*)(char *, int, int))find_function(driver, "cuDeviceGetPCIBusId");
  if (!start || !get || !locate || start(0) != 0) return;
  for (int device = 0; self->size.gpus < MAX_GPUS && get(&device, self->size.gpus) == 0;) {
    char address[32] = "";
    locate(address, sizeof address, device);
    hwloc_obj_t card = hwloc_get_pcidev_by_busidstring(self->topology, address);
    hwloc_obj_t home = card ? hwloc_get_non_io_ancestor_obj(self->topology, card) : NULL;
    bool has_cores = home && !hwloc_bitmap_iszero(home->cpuset);
    self->gpu_homes[self->size.gpus++] = has_cores ? home : hwloc_get_root_obj(self->topology);
  }
}

/* Memory without cores of its own, such as a GPU's or an expander's, is no place for a rank. */
static int count_numa_nodes(hwloc_topology_t topology) {
  hwloc_bitmap_t covered = hwloc_bitmap_alloc();
  int count = 0;
  for (hwloc_obj_t node = NULL;
       (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node));) {
    if (hwloc_bitmap_isincluded(node->cpuset, covered)) continue;
    hwloc_bitmap_or(covered, covered, node->cpuset);
    count++;
  }
  hwloc_bitmap_free(covered);
  return count > 0 ? count : 1;
}

/* The plugins would open displays and OpenCL devices, and their variable is not for the ranks. */
static bool start_without_plugins(hwloc_topology_t *topology) {
  static const char variable[] = "HWLOC_PLUGINS_BLACKLIST";
  bool is_ours = !getenv(variable);
  setenv(variable, "hwloc_gl,hwloc_opencl,hwloc_cuda,hwloc_nvml,hwloc_levelzero,hwloc_rsmi", 0);
  bool is_started = hwloc_topology_init(topology) == 0;
  if (is_ours) unsetenv(variable);
  return is_started;
}

bool machine_survey(machine *result) {
  *result = (machine){0};
  if (!start_without_plugins(&result->topology) ||
      hwloc_topology_set_type_filter(result->topology, HWLOC_OBJ_PCI_DEVICE,
                                     HWLOC_TYPE_FILTER_KEEP_IMPORTANT) != 0 ||
      hwloc_topology_load(result->topology) != 0)
    return refuse("hwloc cannot read this host's layout: %s", strerror(errno));
  hwloc_bitmap_t allowed = hwloc_bitmap_alloc();
  if (hwloc_get_cpubind(result->topology, allowed, HWLOC_CPUBIND_THREAD) == 0)
    hwloc_topology_restrict(result->topology, allowed, HWLOC_RESTRICT_FLAG_ADAPT_IO);
  hwloc_bitmap_free(allowed);
  result->size.cpus = hwloc_get_nbobjs_by_type(result->topology, HWLOC_OBJ_PU);
  result->size.numa_nodes = count_numa_nodes(result->topology);
  find_gpus(result);
  return true;
}

void machine_free(machine *self) {
  if (self->topology) hwloc_topology_destroy(self->topology);
  self->topology = NULL;
}

static char *list_of(hwloc_const_bitmap_t cpus) {
  char *list = NULL;
  return hwloc_bitmap_list_asprintf(&list, cpus) >= 0 ? list : text_of("%s", "");
}

/* The library gives a rank the GPU of its local rank, modulo their number. */
static hwloc_obj_t home_of(const machine *self, int local_rank) {
  if (self->size.gpus == 0) return hwloc_get_root_obj(self->topology);
  return self->gpu_homes[local_rank % self->size.gpus];
}

char *machine_share(const machine *self, int local_rank, int local_size) {
  hwloc_obj_t home = home_of(self, local_rank);
  int place = 0;
  int sharers = 0;
  for (int other = 0; other < local_size; other++) {
    if (home_of(self, other) != home) continue;
    sharers++;
    place += other < local_rank;
  }
  if (sharers > hwloc_bitmap_weight(home->cpuset)) return list_of(home->cpuset);
  hwloc_cpuset_t *shares = allocate((size_t)sharers, sizeof(hwloc_cpuset_t));
  hwloc_distrib(self->topology, &home, 1, shares, (unsigned)sharers, INT_MAX, 0);
  char *list = list_of(shares[place] ? shares[place] : home->cpuset);
  for (int i = 0; i < sharers; i++) hwloc_bitmap_free(shares[i]);
  free(shares);
  return list;
}

bool bind_to_cpus(const char *list) {
  cpu_set_t mask[SETS] = {0};
  hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
  hwloc_bitmap_list_sscanf(cpus, list);
  for (int cpu = 0; cpu < MAX_CPUS; cpu++)
    if (hwloc_bitmap_isset(cpus, (unsigned)cpu)) CPU_SET_S(cpu, sizeof mask, mask);
  hwloc_bitmap_free(cpus);
  return sched_setaffinity(0, sizeof mask, mask) == 0 ||
         refuse("cannot bind to CPUs %s: %s", list, strerror(errno));
}

char *bound_cpus(void) {
  cpu_set_t mask[SETS] = {0};
  sched_getaffinity(0, sizeof mask, mask);
  hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
  for (int cpu = 0; cpu < MAX_CPUS; cpu++)
    if (CPU_ISSET_S(cpu, sizeof mask, mask)) hwloc_bitmap_set(cpus, (unsigned)cpu);
  char *list = list_of(cpus);
  hwloc_bitmap_free(cpus);
  return list;
}

/* Clones share a host name, and containers a kernel. */
void machine_identity(char identity[IDENTITY_BYTES]) {
  char name[HOST_NAME_MAX + 1] = "";
  char boot[40] = "";
  gethostname(name, sizeof name - 1);
  FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
  if (file && fscanf(file, "%39s", boot) != 1) boot[0] = '\0';
  if (file) fclose(file);
  snprintf(identity, IDENTITY_BYTES, "%s/%s", boot, name);
}
