#include "launch/doctor.h"

#include "cli/outcome.h"
#include "launch/machine.h"
#include "launch/mpirun.h"
#include "launch/roles.h"
#include "launch/scratch.h"
#include "launch/versions.h"

#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/utsname.h>

enum { HOST, CPUS, THREADS, GPU, SHARED_MEMORY, FIRST_COMPARED };
enum { GPU_COUNT = FIRST_COMPARED, DEVICE, KERNELS, TRANSPORT, HALAY, MPI, DRIVER, NCCL, FACTS };
static const char *const titles[FACTS] = {"host", "CPUs",   "threads", "GPU",       "shm",
                                          "GPUs", "device", "kernels", "transport", "Halay",
                                          "MPI",  "CUDA",   "NCCL"};

enum { FACT_BYTES = 80, SMALL_SHARED_MIB = 256 };

typedef struct chart {
  char facts[FACTS][FACT_BYTES];
  bool is_first_on_host, is_short_of_shared_memory;
} chart;

#define NOTE(own, fact, ...) snprintf((own)->facts[fact], FACT_BYTES, __VA_ARGS__)

static void fill_in(const halay_context *context, chart *own) {
  struct utsname system;
  struct statvfs shared = {0};
  uname(&system);
  statvfs(SCRATCH_HOME, &shared);
  unsigned long long free_mib = (unsigned long long)shared.f_bavail * shared.f_frsize >> 20;
  machine here;
  if (!machine_survey(&here)) give_up();
  machine_free(&here);
  char *cpus = bound_cpus();
  NOTE(own, HOST, "%s", system.nodename);
  NOTE(own, CPUS, "%s", cpus);
  NOTE(own, THREADS, "%d", halay_thread_count(context));
  NOTE(own, GPU, halay_gpu_index(context) < 0 ? "-" : "%d", halay_gpu_index(context));
  NOTE(own, SHARED_MEMORY, "%llu MiB", free_mib);
  NOTE(own, GPU_COUNT, "%d", here.size.gpus);
  NOTE(own, DEVICE, "%s", halay_device_name(context));
  NOTE(own, KERNELS, "%s", halay_kernels_name(context));
  NOTE(own, TRANSPORT, "%s", halay_transport_name(context));
  NOTE(own, HALAY, "%s", halay_version());
  NOTE(own, MPI, "%.79s", mpi_library_version());
  NOTE(own, DRIVER, "%s", cuda_driver_version());
  NOTE(own, NCCL, "%s", nccl_version());
  own->is_first_on_host = halay_local_rank(context) == 0;
  own->is_short_of_shared_memory = free_mib < SMALL_SHARED_MIB;
  free(cpus);
}

static chart *gather_charts(halay_context *context) {
  chart own = {0};
  fill_in(context, &own);
  size_t ranks = (size_t)halay_size(context);
  chart *all = allocate(ranks, sizeof *all);
  halay_op gather = {HALAY_OP_DEFAULTS,
                     .kind = HALAY_ALLGATHER,
                     .name = "charts",
                     .dtype = HALAY_U8,
                     .ndim = 1,
                     .shape = (int64_t[]){sizeof own},
                     .input = &own,
                     .output = all,
                     .output_bytes = ranks * sizeof own};
  check(halay_run(context, &gather, 1));
  return all;
}

/* What most hosts have; in a tie, what the first of them has. */
static const char *usual(const chart *all, int ranks, int fact) {
  const char *best = "";
  int most = 0;
  for (int rank = 0; rank < ranks; rank++) {
    int votes = 0;
    for (int other = 0; all[rank].is_first_on_host && other < ranks; other++)
      votes +=
          all[other].is_first_on_host && !strcmp(all[rank].facts[fact], all[other].facts[fact]);
    if (votes <= most) continue;
    most = votes;
    best = all[rank].facts[fact];
  }
  return best;
}

static void judge(const chart *one, const char *const *usual_facts, words *oddities) {
  for (int fact = FIRST_COMPARED; fact < FACTS; fact++)
    if (strcmp(one->facts[fact], usual_facts[fact]) != 0)
      words_add(oddities, "%s %s, not %s", titles[fact], one->facts[fact], usual_facts[fact]);
  if (one->is_short_of_shared_memory)
    words_add(oddities, "only %s free in /dev/shm", one->facts[SHARED_MEMORY]);
}

static void print_charts(const chart *all, int ranks, words *findings) {
  const char *usual_facts[FACTS];
  int widths[FACTS];
  printf("rank");
  for (int fact = 0; fact < FACTS; fact++) {
    usual_facts[fact] = usual(all, ranks, fact);
    size_t width = strlen(titles[fact]);
    for (int rank = 0; rank < ranks; rank++)
      if (strlen(all[rank].facts[fact]) > width) width = strlen(all[rank].facts[fact]);
    widths[fact] = fact + 1 < FACTS ? (int)width : 0;
    printf("  %-*s", widths[fact], titles[fact]);
  }
  for (int rank = 0; rank < ranks; rank++) {
    printf("\n%4d", rank);
    for (int fact = 0; fact < FACTS; fact++) printf("  %-*s", widths[fact], all[rank].facts[fact]);
    words oddities = {0};
    judge(&all[rank], usual_facts, &oddities);
    char *text = words_join(&oddities, "; ");
    if (*text) printf(ODD_MARK "odd");
    if (*text) words_add(findings, "rank %d on %s has %s", rank, all[rank].facts[HOST], text);
    free(text);
    words_clear(&oddities);
  }
  printf("\n");
}

/* "auto" falls back to the CPU on all ranks if one cannot use its GPU, and the log says which. */
int doctor_main(void) {
  halay_context *context = NULL;
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "auto"}, &context));
  int ranks = halay_size(context);
  bool is_printer = halay_rank(context) == 0;
  words findings = {0};
  chart *all = gather_charts(context);
  if (is_printer) print_charts(all, ranks, &findings);
  delegate *delegates = allocate((size_t)ranks, sizeof *delegates);
  int host_count = 0;
  for (int rank = 0; rank < ranks; rank++)
    if (all[rank].is_first_on_host)
      delegates[host_count++] = (delegate){rank, all[rank].facts[HOST]};
  if (host_count > 1) examine_links(context, delegates, host_count, &findings);

  bool is_well = findings.count == 0;
  if (is_printer) printf("\n%s", is_well ? "Nothing stands out.\n" : "");
  for (size_t i = 0; i < findings.count; i++) print_line(stdout, "Odd: %s.", findings.items[i]);
  words_clear(&findings);
  free(delegates);
  free(all);
  check(halay_shutdown(context));
  return is_well ? EXIT_SUCCESS : EXIT_FAILURE;
}
