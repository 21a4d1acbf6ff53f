#include "cli/outcome.h"
#include "launch/mpirun.h"
#include "launch/process.h"
#include "launch/roles.h"
#include "launch/scratch.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* mpirun splits its remote shell's path at spaces and colons, and MPICH's allows no argument. So
 * the agent is /proc/PID/exe, and knows itself by that name. */
bool is_started_as_agent(void) {
  return getenv(LAUNCHER_VARIABLE) && strcmp(program_invocation_short_name, "exe") == 0;
}

typedef struct draft {
  words *command;
  const words *users;
  char agent[32], scratch[64];
} draft;

static bool user_gives(const draft *self, const char *word) {
  for (size_t i = 0; i < self->users->count; i++) {
    const char *given = self->users->items[i];
    if (strcmp(given + strspn(given, "-"), word + strspn(word, "-")) == 0) return true;
  }
  return false;
}

/* Open MPI refuses a flag or a parameter that is given twice, so --mpi-args replaces ours. */
static void add_flag(draft *self, const char *name, const char *value) {
  if (!user_gives(self, name)) WORDS_ADD(self->command, name, value);
}

static void add_parameter(draft *self, const char *flag, const char *name, const char *value) {
  if (value && !user_gives(self, name)) WORDS_ADD(self->command, flag, name, value);
}

/* halayrun has read any allocation itself, and has a keeper on each host already. */
static void speak_to_open_mpi_4(draft *self, const char *interfaces, const char *host_count) {
  add_parameter(self, "--mca", "ras", "^slurm,lsf,tm,gridengine");
  add_parameter(self, "--mca", "plm", "rsh");
  add_parameter(self, "--mca", "plm_rsh_agent", self->agent);
  add_parameter(self, "--mca", "plm_rsh_no_tree_spawn", "1");
  add_parameter(self, "--mca", "plm_rsh_num_concurrent", host_count);
  add_parameter(self, "--mca", "orte_keep_fqdn_hostnames", "1");
  add_parameter(self, "--mca", "orte_tmpdir_base", self->scratch);
  add_parameter(self, "--mca", "btl_vader_backing_directory", self->scratch);
  add_parameter(self, "--mca", "oob_tcp_if_include", interfaces);
}

static void speak_to_open_mpi_5(draft *self, const char *interfaces, const char *host_count) {
  add_parameter(self, "--prtemca", "ras", "^slurm,lsf,pbs,gridengine");
  add_parameter(self, "--prtemca", "plm", "ssh");
  add_parameter(self, "--prtemca", "plm_ssh_agent", self->agent);
  add_parameter(self, "--prtemca", "plm_ssh_no_tree_spawn", "1");
  add_parameter(self, "--prtemca", "plm_ssh_num_concurrent", host_count);
  add_parameter(self, "--prtemca", "prte_keep_fqdn_hostnames", "1");
  add_parameter(self, "--prtemca", "prte_tmpdir_base", self->scratch);
  add_parameter(self, "--mca", "btl_sm_backing_directory", self->scratch);
  add_parameter(self, "--prtemca", "prte_if_include", interfaces);
}

static void speak_to_hydra(draft *self, const char *interfaces) {
  add_flag(self, "-rmk", "user");
  add_flag(self, "-launcher", "rsh");
  add_flag(self, "-launcher-exec", self->agent);
  add_flag(self, "-genvnone", NULL); /* the keepers have the environment */
  if (!interfaces || user_gives(self, "-iface")) return;
  words_add(self->command, "-iface");
  words_add(self->command, "%.*s", (int)strcspn(interfaces, ","), interfaces);
}

/* Open MPI puts each parameter on its daemons' command line, in double quotes alone. */
static bool check_value(const char *place, const char *value) {
  return !strpbrk(value, "$`\"\\") ||
         refuse("%s has '%s', but mpirun would let a shell act on $, `, \" and \\", place, value);
}

bool mpirun_check_values(const options *given) {
  bool is_safe = !given->interfaces || check_value("--network-interface", given->interfaces);
  for (size_t i = 0; is_safe && i < given->mpi_arguments.count; i++)
    is_safe = check_value("--mpi-args", given->mpi_arguments.items[i]);
  for (char **entry = environ; is_safe && *entry; entry++) {
    const char *mark = strstr(*entry, "_MCA_");
    if (mark && mark < strchrnul(*entry, '=')) is_safe = check_value("the environment", *entry);
  }
  return is_safe;
}

void mpirun_command(const mpirun *self, const options *given, const mpi_layout *layout,
                    words *command) {
  draft line = {.command = command, .users = &given->mpi_arguments};
  char host_count[24];
  snprintf(host_count, sizeof host_count, "%zu", layout->hosts.count);
  snprintf(line.agent, sizeof line.agent, "/proc/%d/exe", getpid());
  snprintf(line.scratch, sizeof line.scratch, SCRATCH_HOME "%s", layout->job_name);
  char *hosts = words_join(&layout->hosts, ",");
  WORDS_ADD(command, self->path, self->dialect == HYDRA ? "-hosts" : "--host", hosts);
  free(hosts);
  if (self->dialect == OPEN_MPI_4) speak_to_open_mpi_4(&line, given->interfaces, host_count);
  if (self->dialect == OPEN_MPI_5) speak_to_open_mpi_5(&line, given->interfaces, host_count);
  if (self->dialect == HYDRA) {
    speak_to_hydra(&line, given->interfaces);
  } else {
    add_flag(&line, "--allow-run-as-root", NULL);
    add_flag(&line, "--bind-to", "none");
    add_flag(&line, "--map-by", "slot");
    add_parameter(&line, "--mca", "btl_tcp_if_include", given->interfaces);
    add_parameter(&line, "--mca", "mpi_yield_when_idle", layout->is_crowded ? "1" : NULL);
  }
  words_add_all(command, (const char *const *)given->mpi_arguments.items);
  words_add(command, "-np");
  words_add(command, "%d", layout->ranks);
  WORDS_ADD(command, own_path(), AS_WARDEN);
}
