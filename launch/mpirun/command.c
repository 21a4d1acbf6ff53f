#include "launch/mpirun/command.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/common/session_dir.h"
#include "launch/rank_wrapper/rank_wrapper.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct command_builder {
  strlist *command;
  const strlist *user_arguments;
  char ssh_shim[32], session_dir[64];
} command_builder;

static bool is_given_by_user(const command_builder *self, const char *name) {
  for (size_t i = 0; i < self->user_arguments->count; i++) {
    const char *argument = self->user_arguments->items[i];
    if (strcmp(argument + strspn(argument, "-"), name + strspn(name, "-")) == 0) return true;
  }
  return false;
}

/* Open MPI refuses a flag or a parameter that is given twice, so one in --mpi-args replaces
 * halayrun's own. */
static void add_flag(command_builder *self, const char *name, const char *value) {
  if (!is_given_by_user(self, name)) STRLIST_ADD(self->command, name, value);
}

static void add_mca_param(command_builder *self, const char *flag, const char *name,
                          const char *value) {
  if (value && !is_given_by_user(self, name)) STRLIST_ADD(self->command, flag, name, value);
}

/* halayrun has already read any allocation and started a host daemon on each host. So mpirun must
 * ignore the scheduler, and start each of its daemons through the ssh shim. */
static void add_open_mpi_4_options(command_builder *self, const char *interfaces,
                                   const char *host_count) {
  add_mca_param(self, "--mca", "ras", "^slurm,lsf,tm,gridengine");
  add_mca_param(self, "--mca", "plm", "rsh");
  add_mca_param(self, "--mca", "plm_rsh_agent", self->ssh_shim);
  add_mca_param(self, "--mca", "plm_rsh_no_tree_spawn", "1");
  add_mca_param(self, "--mca", "plm_rsh_num_concurrent", host_count);
  add_mca_param(self, "--mca", "orte_keep_fqdn_hostnames", "1");
  add_mca_param(self, "--mca", "orte_tmpdir_base", self->session_dir);
  add_mca_param(self, "--mca", "btl_vader_backing_directory", self->session_dir);
  add_mca_param(self, "--mca", "oob_tcp_if_include", interfaces);
}

static void add_open_mpi_5_options(command_builder *self, const char *interfaces,
                                   const char *host_count) {
  add_mca_param(self, "--prtemca", "ras", "^slurm,lsf,pbs,gridengine");
  add_mca_param(self, "--prtemca", "plm", "ssh");
  add_mca_param(self, "--prtemca", "plm_ssh_agent", self->ssh_shim);
  add_mca_param(self, "--prtemca", "plm_ssh_no_tree_spawn", "1");
  add_mca_param(self, "--prtemca", "plm_ssh_num_concurrent", host_count);
  add_mca_param(self, "--prtemca", "prte_keep_fqdn_hostnames", "1");
  add_mca_param(self, "--prtemca", "prte_tmpdir_base", self->session_dir);
  add_mca_param(self, "--mca", "btl_sm_backing_directory", self->session_dir);
  add_mca_param(self, "--prtemca", "prte_if_include", interfaces);
}

static void add_hydra_options(command_builder *self, const char *interfaces) {
  add_flag(self, "-rmk", "user");
  add_flag(self, "-launcher", "rsh");
  add_flag(self, "-launcher-exec", self->ssh_shim);
  add_flag(self, "-genvnone", NULL); /* the host daemons have the environment */
  if (!interfaces || is_given_by_user(self, "-iface")) return;
  strlist_add(self->command, "-iface");
  strlist_add(self->command, "%.*s", (int)strcspn(interfaces, ","), interfaces);
  /* The ranks of an MPICH that is built on UCX do not follow -iface. */
  if (!getenv("UCX_NET_DEVICES"))
    STRLIST_ADD(self->command, "-genv", "UCX_NET_DEVICES", interfaces);
}

/* Open MPI puts each MCA parameter on its daemons' command line, guarded only by double quotes. */
static bool check_value(const char *origin, const char *value) {
  return !strpbrk(value, "$`\"\\") ||
         fail("%s has '%s', but mpirun would let a shell act on $, `, \" and \\", origin, value);
}

bool mpirun_check_shell_safety(const options *opts) {
  bool is_safe = true;
  for (size_t i = 0; is_safe && i < opts->mpi_arguments.count; i++)
    is_safe = check_value("--mpi-args", opts->mpi_arguments.items[i]);
  for (char **entry = environ; is_safe && *entry; entry++) {
    const char *mark = strstr(*entry, "_MCA_");
    if (mark && mark < strchrnul(*entry, '=')) is_safe = check_value("the environment", *entry);
  }
  return is_safe;
}

void mpirun_command(const mpirun *self, const options *opts, const mpi_layout *layout,
                    strlist *command) {
  command_builder builder = {.command = command, .user_arguments = &opts->mpi_arguments};
  char host_count[24];
  snprintf(host_count, sizeof host_count, "%zu", layout->hosts.count);
  snprintf(builder.ssh_shim, sizeof builder.ssh_shim, "/proc/%d/exe", getpid());
  snprintf(builder.session_dir, sizeof builder.session_dir, SHM_DIR "%s", layout->session_name);
  char *hosts = strlist_join(&layout->hosts, ",");
  STRLIST_ADD(command, self->path, self->flavor == HYDRA ? "-hosts" : "--host", hosts);
  free(hosts);
  if (self->flavor == OPEN_MPI_4)
    add_open_mpi_4_options(&builder, opts->site_excludes_for_daemons ? NULL : opts->interfaces,
                           host_count);
  if (self->flavor == OPEN_MPI_5) add_open_mpi_5_options(&builder, opts->interfaces, host_count);
  if (self->flavor == HYDRA) {
    add_hydra_options(&builder, opts->interfaces);
  } else {
    add_flag(&builder, "--allow-run-as-root", NULL);
    add_flag(&builder, "--bind-to", "none");
    add_flag(&builder, "--map-by", "slot");
    add_mca_param(&builder, "--mca", "btl_tcp_if_include",
                  opts->site_excludes_for_ranks ? NULL : opts->interfaces);
    add_mca_param(&builder, "--mca", "mpi_yield_when_idle", layout->is_oversubscribed ? "1" : NULL);
  }
  strlist_extend(command, (const char *const *)opts->mpi_arguments.items);
  strlist_add(command, "-np");
  strlist_add(command, "%d", layout->ranks);
  STRLIST_ADD(command, own_path(), AS_RANK_WRAPPER);
}
