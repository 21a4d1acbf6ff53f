#include "launch/supervisor/dry_run.h"

#include "cli/errors.h"
#include "cli/print.h"
#include "launch/supervisor/placement.h"

static void print_list(const char *title, const strlist *list) {
  char *text = strlist_shell_quote(list);
  if (list->count > 0) print_line(stdout, "%s: %s", title, text);
  free(text);
}

/* A value may be a secret, and a plan is often pasted into a report. */
static void print_variable_names(const strlist *variables) {
  strlist names = {0};
  strlist_add_variable_names(&names, variables->items);
  print_list("variables", &names);
  strlist_clear(&names);
}

/* Returns 0 unless the host's number of GPUs is known without asking that host. */
static int known_gpus(const options *opts, const host_spec *spec) {
  return options_set_visible_devices(opts) ? 0 : spec->allocated_gpus;
}

static void print_host(const options *opts, const host_topology *local, const job_host *host) {
  bool is_guess =
      !host->is_local && host->spec.slots == SLOTS_AUTO && !known_gpus(opts, &host->spec);
  print_line(stdout, "host %s: %d rank(s)%s", host->spec.name, host->ranks,
             is_guess ? ", if it is like this host" : "");
  strlist command = {0};
  if (!host->is_local) host_daemon_command(opts, &host->spec, &command);
  print_list("  reached by", &command);
  strlist_clear(&command);
  for (int i = 0; host->is_local && !opts->is_unbound && i < host->ranks; i++) {
    char *cpus = topology_cpus_of_rank(local, i, host->ranks);
    printf("  rank %d: CPUs %s", i, cpus);
    if (local->resources.gpus > 0) printf(", GPU %d", i % local->resources.gpus);
    printf("\n");
    free(cpus);
  }
}

static void print_plan(const job *self, const host_topology *local, const job_host *hosts) {
  for (size_t i = 0; i < self->listed.count; i++) print_host(&self->opts, local, &hosts[i]);
  mpi_layout layout = {.session_name = "halayrun-JOB"};
  strlist command = {0};
  describe_layout(hosts, self->listed.count, &layout);
  mpirun_command(&self->mpi, &self->opts, &layout, &command);
  print_variable_names(&self->opts.variables);
  print_list("program", &self->opts.program);
  print_list("mpirun", &command);
  strlist_clear(&command);
  strlist_clear(&layout.hosts);
}

bool print_dry_run(const job *self) {
  host_topology local;
  if (!topology_load(&local)) return false;
  job_host *hosts = allocate(self->listed.count + 1, sizeof *hosts);
  for (size_t i = 0; i < self->listed.count; i++) {
    const host_spec *spec = &self->listed.items[i];
    hosts[i] = (job_host){.spec = *spec,
                          .state = HOST_READY,
                          .resources = local.resources,
                          .is_local = host_is_local(spec)};
    if (hosts[i].is_local) host_identity(hosts[i].identity);
    if (known_gpus(&self->opts, spec)) hosts[i].resources.gpus = spec->allocated_gpus;
  }
  bool is_placed = place_ranks(hosts, self->listed.count, &self->opts, true) > 0;
  if (is_placed) print_plan(self, &local, hosts);
  free(hosts);
  topology_free(&local);
  return is_placed;
}
