#include "launch/previews.h"

#include "cli/outcome.h"
#include "launch/versions.h"

#include <stdio.h>

static void print_words(const char *title, const words *list) {
  char *text = words_quote(list);
  if (list->count > 0) print_line(stdout, "%s: %s", title, text);
  free(text);
}

/* 0 unless the host's number of GPUs is known without asking that host. */
static int known_gpus(const options *given, const host *one) {
  return options_choose_gpus(given) ? 0 : one->allocated_gpus;
}

static void print_member(const options *given, const machine *here, const member *one) {
  bool is_guess =
      !one->is_here && one->host->slots == SLOTS_UNSTATED && !known_gpus(given, one->host);
  print_line(stdout, "host %s: %d rank(s)%s", one->host->name, one->ranks,
             is_guess ? ", if it is like this host" : "");
  words command = {0};
  if (!one->is_here) keeper_command(given, one->host, &command);
  print_words("  reached by", &command);
  words_clear(&command);
  for (int i = 0; one->is_here && !given->is_unbound && i < one->ranks; i++) {
    char *cpus = machine_share(here, i, one->ranks);
    printf("  rank %d: CPUs %s", i, cpus);
    if (here->size.gpus > 0) printf(", GPU %d", i % here->size.gpus);
    printf("\n");
    free(cpus);
  }
}

static void print_plan(const launcher *self, const machine *here, const member *members) {
  for (size_t i = 0; i < self->hosts.count; i++) print_member(&self->given, here, &members[i]);
  mpi_layout layout = {.job_name = "halayrun-JOB"};
  words command = {0};
  describe_layout(members, self->hosts.count, &layout);
  mpirun_command(&self->mpi, &self->given, &layout, &command);
  print_words("variables", &self->given.variables);
  print_words("program", &self->given.program);
  print_words("mpirun", &command);
  words_clear(&command);
  words_clear(&layout.hosts);
}

bool print_dry_run(const launcher *self) {
  machine here;
  if (!machine_survey(&here)) return false;
  member *members = allocate(self->hosts.count, sizeof *members);
  for (size_t i = 0; i < self->hosts.count; i++) {
    const host *one = &self->hosts.items[i];
    members[i] = (member){.host = one, .size = here.size, .is_here = host_is_local(one)};
    if (members[i].is_here) machine_identity(members[i].identity);
    if (known_gpus(&self->given, one)) members[i].size.gpus = one->allocated_gpus;
  }
  bool is_placed = place_ranks(members, self->hosts.count, &self->given) > 0;
  if (is_placed) print_plan(self, &here, members);
  free(members);
  machine_free(&here);
  return is_placed;
}

/* Only the library knows whether it was built for GPUs. */
static void print_device_support(void) {
  setenv("OMPI_MCA_btl", "self", 1); /* alone, Open MPI 5 would leave a file in /dev/shm */
  halay_context *context = NULL;
  halay_options wanted = {HALAY_OPTIONS_DEFAULTS, .device = "cuda"};
  if (halay_init(&wanted, &context) == HALAY_OK)
    printf("GPU: %s\n", halay_device_name(context));
  else
    printf("GPU: %s\n", halay_last_error());
  check(halay_shutdown(context));
  check(halay_init(NULL, &context));
  printf("CPU kernels: %s\n", halay_kernels_name(context));
  check(halay_shutdown(context));
}

bool print_build(const launcher *self) {
  machine here;
  if (!machine_survey(&here)) return false;
  printf("Halay: %s\nMPI: %s\n", halay_version(), mpi_library_version());
  print_line(stdout, "mpirun: %s", self->mpi.path);
  printf("CUDA driver: %s\nNCCL: %s\n", cuda_driver_version(), nccl_version());
  print_device_support();
  printf("this host: %d GPU(s), %d NUMA node(s), %d CPU(s)\n", here.size.gpus, here.size.numa_nodes,
         here.size.cpus);
  machine_free(&here);
  return true;
}
