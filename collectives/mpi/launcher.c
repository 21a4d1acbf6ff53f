#include "collectives/mpi/launcher.h"

#include "core/os/environment.h"
#include "core/os/processes.h"
#include "core/util.h"

#include <fnmatch.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Open MPI's mpirun, then MPICH's or srun --mpi=pmi2, then srun --mpi=pmix. The order matters,
 * because Open MPI's mpirun also sets PMIX_RANK. */
static const mpi_launcher launchers[] = {
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", ABI_OPEN_MPI},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ABI_MPICH},
    {"PMIX_RANK", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", ABI_ANY}};

const mpi_launcher *launcher_find(void) {
  for (size_t i = 0; i < LENGTH(launchers); i++)
    if (getenv(launchers[i].rank_variable)) return &launchers[i];
  return NULL;
}

static double number_in(const char *variable) {
  char text[VALUE_BYTES];
  return environment_text(variable, text) ? parse_number(text) : NAN;
}

bool launcher_has_one_host(const mpi_launcher *self) {
  return number_in(self->local_size_variable) == number_in(self->size_variable);
}

bool launcher_find_prefix(char prefix[PATH_MAX]) {
  for (pid_t process = getppid(); process > 0; process = process_parent(process)) {
    char link[32];
    snprintf(link, sizeof link, "/proc/%d/exe", process);
    if (!realpath(link, prefix) ||
        fnmatch("*/bin/@(mpirun*|mpiexec*|orte*|prte*|hydra_pmi_proxy)", prefix, FNM_EXTMATCH) != 0)
      continue;
    return dirname(dirname(prefix)) == prefix;
  }
  return false;
}

halay_status launcher_check_alone(void) {
  /* A size counts only if its rank variable is set, since a job's shell may set only the size. */
  static const char *const pairs[][2] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
                                         {"PMI_SIZE", "PMI_RANK"},
                                         {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
                                         {"WORLD_SIZE", "RANK"},
                                         {"WORLD_SIZE", "LOCAL_RANK"}};
  for (size_t i = 0; i < LENGTH(pairs); i++) {
    char size[VALUE_BYTES];
    if (!environment_text(pairs[i][0], size) || !getenv(pairs[i][1])) continue;
    if (!(parse_number(size) > 1)) return HALAY_OK;
    return FAIL(HALAY_ERROR_MISMATCH,
                "halay_init: MPI has this process as rank 0 of 1, but %s is %.20s, so each process "
                "would train alone. Start the job with the mpirun of the program's MPI, which "
                "halayrun takes as --mpirun, or with srun --mpi=pmix, or else give "
                "halay_options.allgather; to run alone on purpose, unset %s",
                pairs[i][0], size, pairs[i][0]);
  }
  return HALAY_OK;
}
