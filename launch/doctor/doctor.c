#include "launch/doctor/doctor.h"

#include "cli/errors.h"
#include "cli/print.h"
#include "launch/common/libraries.h"
#include "launch/common/session_dir.h"
#include "launch/doctor/network.h"
#include "launch/hosts/topology.h"

#include <string.h>
#include <sys/statvfs.h>
#include <sys/utsname.h>

enum { HOST, CPUS, THREADS, GPU, SHARED_MEMORY, FIRST_COMPARED };
enum {
  GPU_COUNT = FIRST_COMPARED,
  DEVICE,
  KERNELS,
  TRANSPORT,
  HALAY,
  MPI,
  DRIVER,
  NCCL,
  FIELD_COUNT
};
static const char *const titles[FIELD_COUNT] = {"host", "CPUs",   "threads", "GPU",       "shm",
                                                "GPUs", "device", "kernels", "transport", "Halay",
                                                "MPI",  "CUDA",   "NCCL"};

enum { FIELD_BYTES = 80, MIN_SHM_MIB = 256 };

typedef struct rank_info {
  char fields[FIELD_COUNT][FIELD_BYTES];
  bool is_local_root, is_short_of_shared_memory;
} rank_info;

#define SET_FIELD(own, field, ...) snprintf((own)->fields[field], FIELD_BYTES, __VA_ARGS__)

static void describe_rank(const halay_context *context, rank_info *own) {
  struct utsname system;
  struct statvfs shared = {0};
  uname(&system);
  statvfs(SHM_DIR, &shared);
  unsigned long long free_mib = (unsigned long long)shared.f_bavail * shared.f_frsize >> 20;
  host_topology topology;
  if (!topology_load(&topology)) exit_with_error();
  topology_free(&topology);
  char *cpus = bound_cpus();
  SET_FIELD(own, HOST, "%s", system.nodename);
  SET_FIELD(own, CPUS, "%s", cpus);
  SET_FIELD(own, THREADS, "%d", halay_thread_count(context));
  SET_FIELD(own, GPU, halay_gpu_index(context) < 0 ? "-" : "%d", halay_gpu_index(context));
  SET_FIELD(own, SHARED_MEMORY, "%llu MiB", free_mib);
  SET_FIELD(own, GPU_COUNT, "%d", topology.resources.gpus);
  SET_FIELD(own, DEVICE, "%s", halay_device_name(context));
  SET_FIELD(own, KERNELS, "%s", halay_kernels_name(context));
  SET_FIELD(own, TRANSPORT, "%s", halay_transport_name(context));
  SET_FIELD(own, HALAY, "%s", halay_version());
  SET_FIELD(own, MPI, "%.79s", halay_mpi_version(context));
  SET_FIELD(own, DRIVER, "%s", cuda_driver_version());
  SET_FIELD(own, NCCL, "%s", nccl_version());
  own->is_local_root = halay_local_rank(context) == 0;
  own->is_short_of_shared_memory = free_mib < MIN_SHM_MIB;
  free(cpus);
}

static rank_info *gather_rank_info(halay_context *context) {
  rank_info own = {0};
  describe_rank(context, &own);
  size_t ranks = (size_t)halay_size(context);
  rank_info *all = allocate(ranks, sizeof *all);
  halay_op gather = {HALAY_OP_DEFAULTS,
                     .kind = HALAY_ALLGATHER,
                     .name = "rank_info",
                     .dtype = HALAY_U8,
                     .ndim = 1,
                     .shape = (int64_t[]){sizeof own},
                     .input = &own,
                     .output = all,
                     .output_bytes = ranks * sizeof own};
  check(halay_run(context, &gather, 1));
  return all;
}

/* Returns the value that most hosts have. A tie goes to the host with the lowest rank. */
static const char *majority_value(const rank_info *all, int ranks, int field) {
  const char *best = "";
  int most = 0;
  for (int rank = 0; rank < ranks; rank++) {
    int votes = 0;
    for (int other = 0; all[rank].is_local_root && other < ranks; other++)
      votes +=
          all[other].is_local_root && !strcmp(all[rank].fields[field], all[other].fields[field]);
    if (votes <= most) continue;
    most = votes;
    best = all[rank].fields[field];
  }
  return best;
}

static void find_problems(const rank_info *info, const char *const *majority, strlist *problems) {
  for (int field = FIRST_COMPARED; field < FIELD_COUNT; field++)
    if (strcmp(info->fields[field], majority[field]) != 0)
      strlist_add(problems, "%s %s, not %s", titles[field], info->fields[field], majority[field]);
  if (info->is_short_of_shared_memory)
    strlist_add(problems, "only %s free in /dev/shm", info->fields[SHARED_MEMORY]);
}

static void print_rank_table(const rank_info *all, int ranks, strlist *warnings) {
  const char *majority[FIELD_COUNT];
  int widths[FIELD_COUNT];
  printf("rank");
  for (int field = 0; field < FIELD_COUNT; field++) {
    majority[field] = majority_value(all, ranks, field);
    size_t width = strlen(titles[field]);
    for (int rank = 0; rank < ranks; rank++)
      if (strlen(all[rank].fields[field]) > width) width = strlen(all[rank].fields[field]);
    widths[field] = field + 1 < FIELD_COUNT ? (int)width : 0;
    printf("  %-*s", widths[field], titles[field]);
  }
  for (int rank = 0; rank < ranks; rank++) {
    printf("\n%4d", rank);
    for (int field = 0; field < FIELD_COUNT; field++)
      printf("  %-*s", widths[field], all[rank].fields[field]);
    strlist problems = {0};
    find_problems(&all[rank], majority, &problems);
    char *text = strlist_join(&problems, "; ");
    if (*text) printf(WARNING_MARK "odd");
    if (*text) strlist_add(warnings, "rank %d on %s has %s", rank, all[rank].fields[HOST], text);
    free(text);
    strlist_clear(&problems);
  }
  printf("\n");
}

/* With "auto", all ranks use the CPU if one cannot use its GPU, and the log names that rank. */
int doctor_main(void) {
  halay_context *context = NULL;
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "auto"}, &context));
  int ranks = halay_size(context);
  bool is_root = halay_rank(context) == 0;
  strlist warnings = {0};
  rank_info *all = gather_rank_info(context);
  if (is_root) print_rank_table(all, ranks, &warnings);
  local_root *local_roots = allocate((size_t)ranks, sizeof *local_roots);
  int host_count = 0;
  for (int rank = 0; rank < ranks; rank++)
    if (all[rank].is_local_root)
      local_roots[host_count++] = (local_root){rank, all[rank].fields[HOST]};
  if (host_count > 1) measure_network(context, local_roots, host_count, &warnings);

  bool is_healthy = warnings.count == 0;
  if (is_root) printf("\n%s", is_healthy ? "Nothing stands out.\n" : "");
  for (size_t i = 0; i < warnings.count; i++) print_line(stdout, "Odd: %s.", warnings.items[i]);
  strlist_clear(&warnings);
  free(local_roots);
  free(all);
  check(halay_shutdown(context));
  return is_healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}
