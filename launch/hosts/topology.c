#include "launch/hosts/topology.h"

#include "cli/errors.h"
#include "launch/common/libraries.h"
#include "launch/common/strings.h"

#include <errno.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CPUS = 8192, SETS = MAX_CPUS / CPU_SETSIZE };

/* Only the CUDA driver knows which GPUs a rank will see, and in what order. */
static void find_gpus(host_topology *self) {
  static const char driver[] = "libcuda.so.1";
  int (*cu_init)(unsigned) = (int (*)(unsigned))find_function(driver, "cuInit");
  int (*get_device)(int *, int) = (int (*)(int *, int))find_function(driver, "cuDeviceGet");
  int (*get_bus_id)(char *, int, int) =
      (int (*)(char *, int, int))find_function(driver, "cuDeviceGetPCIBusId");
  if (!cu_init || !get_device || !get_bus_id || cu_init(0) != 0) return;
  for (int device = 0;
       self->resources.gpus < MAX_GPUS && get_device(&device, self->resources.gpus) == 0;) {
    char address[32] = "";
    get_bus_id(address, sizeof address, device);
    hwloc_obj_t pci_device = hwloc_get_pcidev_by_busidstring(self->hwloc, address);
    hwloc_obj_t ancestor =
        pci_device ? hwloc_get_non_io_ancestor_obj(self->hwloc, pci_device) : NULL;
    bool has_cores = ancestor && !hwloc_bitmap_iszero(ancestor->cpuset);
    self->gpu_ancestors[self->resources.gpus++] =
        has_cores ? ancestor : hwloc_get_root_obj(self->hwloc);
  }
}

/* A NUMA node without CPUs of its own, such as GPU or CXL memory, cannot run a rank. */
static int count_numa_nodes(hwloc_topology_t hwloc) {
  hwloc_bitmap_t covered = hwloc_bitmap_alloc();
  int count = 0;
  for (hwloc_obj_t node = NULL;
       (node = hwloc_get_next_obj_by_type(hwloc, HWLOC_OBJ_NUMANODE, node));) {
    if (hwloc_bitmap_isincluded(node->cpuset, covered)) continue;
    hwloc_bitmap_or(covered, covered, node->cpuset);
    count++;
  }
  hwloc_bitmap_free(covered);
  return count > 0 ? count : 1;
}

/* hwloc's plugins would open displays and OpenCL devices. The variable that disables the plugins is
 * unset afterwards, so that the ranks do not inherit it. */
static bool init_without_plugins(hwloc_topology_t *hwloc) {
  static const char variable[] = "HWLOC_PLUGINS_BLACKLIST";
  bool is_ours = !getenv(variable);
  setenv(variable, "hwloc_gl,hwloc_opencl,hwloc_cuda,hwloc_nvml,hwloc_levelzero,hwloc_rsmi", 0);
  bool is_started = hwloc_topology_init(hwloc) == 0;
  if (is_ours) unsetenv(variable);
  return is_started;
}

bool topology_load(host_topology *result) {
  *result = (host_topology){0};
  if (!init_without_plugins(&result->hwloc) ||
      hwloc_topology_set_type_filter(result->hwloc, HWLOC_OBJ_PCI_DEVICE,
                                     HWLOC_TYPE_FILTER_KEEP_IMPORTANT) != 0 ||
      hwloc_topology_load(result->hwloc) != 0)
    return fail("hwloc cannot read this host's layout: %s", strerror(errno));
  hwloc_bitmap_t allowed = hwloc_bitmap_alloc();
  if (hwloc_get_cpubind(result->hwloc, allowed, HWLOC_CPUBIND_THREAD) == 0)
    hwloc_topology_restrict(result->hwloc, allowed, HWLOC_RESTRICT_FLAG_ADAPT_IO);
  hwloc_bitmap_free(allowed);
  result->resources.cpus = hwloc_get_nbobjs_by_type(result->hwloc, HWLOC_OBJ_PU);
  result->resources.numa_nodes = count_numa_nodes(result->hwloc);
  find_gpus(result);
  return true;
}

void topology_free(host_topology *self) {
  if (self->hwloc) hwloc_topology_destroy(self->hwloc);
  self->hwloc = NULL;
}

static char *format_cpu_list(hwloc_const_bitmap_t cpus) {
  char *list = NULL;
  return hwloc_bitmap_list_asprintf(&list, cpus) >= 0 ? list : format_string("%s", "");
}

/* The library gives each rank the GPU at its local rank, modulo the number of GPUs. */
static hwloc_obj_t gpu_ancestor_of(const host_topology *self, int local_rank) {
  if (self->resources.gpus == 0) return hwloc_get_root_obj(self->hwloc);
  return self->gpu_ancestors[local_rank % self->resources.gpus];
}

char *topology_cpus_of_rank(const host_topology *self, int local_rank, int local_size) {
  hwloc_obj_t ancestor = gpu_ancestor_of(self, local_rank);
  int index = 0;
  int rank_count = 0;
  for (int other = 0; other < local_size; other++) {
    if (gpu_ancestor_of(self, other) != ancestor) continue;
    rank_count++;
    index += other < local_rank;
  }
  if (rank_count > hwloc_bitmap_weight(ancestor->cpuset)) return format_cpu_list(ancestor->cpuset);
  hwloc_cpuset_t *cpusets = allocate((size_t)rank_count, sizeof(hwloc_cpuset_t));
  hwloc_distrib(self->hwloc, &ancestor, 1, cpusets, (unsigned)rank_count, INT_MAX, 0);
  char *list = format_cpu_list(cpusets[index] ? cpusets[index] : ancestor->cpuset);
  for (int i = 0; i < rank_count; i++) hwloc_bitmap_free(cpusets[i]);
  free(cpusets);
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
         fail("cannot bind to CPUs %s: %s", list, strerror(errno));
}

char *bound_cpus(void) {
  cpu_set_t mask[SETS] = {0};
  sched_getaffinity(0, sizeof mask, mask);
  hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
  for (int cpu = 0; cpu < MAX_CPUS; cpu++)
    if (CPU_ISSET_S(cpu, sizeof mask, mask)) hwloc_bitmap_set(cpus, (unsigned)cpu);
  char *list = format_cpu_list(cpus);
  hwloc_bitmap_free(cpus);
  return list;
}
