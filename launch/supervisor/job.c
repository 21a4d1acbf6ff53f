#include "launch/supervisor/job.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/doctor/doctor.h"
#include "launch/hosts/hostfile.h"
#include "launch/hosts/slurm.h"
#include "launch/mpirun/command.h"
#include "launch/mpirun/site_settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool find_hosts(job *self) {
  const options *opts = &self->opts;
  host_list *list = &self->listed;
  if (opts->discovery_script) {
    bool has_list = discovery_run(opts->discovery_script, opts->start_timeout_seconds, list);
    host_list_set_default_slots(list, (int)opts->slots_per_host);
    return has_list;
  }
  if ((opts->host_text && !hostfile_parse_list(list, opts->host_text)) ||
      (opts->hostfile && !hostfile_read(list, opts->hostfile)) ||
      (is_in_slurm() && !slurm_find_hosts(list, opts->ranks == 0)) ||
      (list->count == 0 && !host_list_add(list, "localhost", SLOTS_AUTO)))
    return false;
  host_list_set_default_slots(list, (int)opts->slots_per_host);
  if (opts->ranks == 0) return true;
  host_list_divide_ranks(list, (int)opts->ranks);
  int slots = 0;
  for (size_t i = 0; i < list->count; i++) slots += list->items[i].slots;
  return opts->min_ranks || slots >= opts->ranks ||
         fail("-np is %d, but the hosts have %d slot(s)", (int)opts->ranks, slots);
}

/* A job that needs no srun may run in a container that has none of Slurm's commands. */
static bool find_allocated_gpus(job *self) {
  for (size_t i = 0; i < self->listed.count; i++)
    if (is_reached_by_srun(&self->opts, &self->listed.items[i]))
      return slurm_find_gpus(&self->listed);
  return true;
}

static bool has_remote_hosts(const job *self) {
  for (size_t i = 0; i < self->listed.count; i++)
    if (!host_is_local(&self->listed.items[i])) return true;
  return self->opts.discovery_script != NULL;
}

void job_show_command(job *self, const strlist *command) {
  if (!self->opts.is_verbose) return;
  char *text = strlist_shell_quote(command);
  output_message(&self->output, "running %s", text);
  free(text);
}

bool job_prepare(job *self, char **argv) {
  options *opts = &self->opts;
  unset_outer_job_variables();
  if (!options_parse(argv, opts)) return false;
  /* A rank's stdout is always a terminal, so TERM is what keeps progress bars out of a log. */
  if (!isatty(STDOUT_FILENO) || opts->output_folder) setenv("TERM", "dumb", 1);
  for (size_t i = 0; i < opts->variables.count; i++) putenv(opts->variables.items[i]);
  if (opts->ssh_identity && access(opts->ssh_identity, R_OK) != 0)
    return fail("-i: cannot read %s: %s", opts->ssh_identity, strerror(errno));
  if (opts->is_doctor) {
    STRLIST_ADD(&opts->program, own_path(), AS_DOCTOR);
    setenv("HALAY_TIMEOUT_SECONDS", "60", 0);
    opts->is_untagged = true;
  }
  self->output.opts = opts;
  return mpirun_check_shell_safety(opts) && find_hosts(self) && find_allocated_gpus(self) &&
         mpirun_find(opts->mpirun, &self->mpi) &&
         adopt_site_settings(&self->mpi, opts, has_remote_hosts(self));
}
