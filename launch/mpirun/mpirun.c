#include "launch/mpirun/mpirun.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/common/strings.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { VERSION_TIMEOUT_MS = 20000 };

/* Open MPI answers "mpirun (Open MPI) 4.1.4", or "(OpenRTE)" under another name. MPICH answers
 * "HYDRA build details:", and then "Version: 5.0.2". */
static bool try_mpirun(const char *path, mpirun *result) {
  char *answer = process_capture((char *[]){(char *)path, "--version", NULL}, VERSION_TIMEOUT_MS);
  snprintf(result->path, sizeof result->path, "%s", path);
  const char *vendor = strstr(answer, "(Open");
  const char *before_number = vendor ? strchr(vendor, ')') : strstr(answer, "Version:");
  char number[32] = "";
  if (before_number) sscanf(before_number, "%*s %31s", number);
  long major = strtol(number, NULL, 10);
  result->flavor = !vendor ? HYDRA : major == 4 ? OPEN_MPI_4 : OPEN_MPI_5;
  snprintf(result->version, sizeof result->version, "%s %s", vendor ? "Open MPI" : "MPICH", number);
  bool ok = (vendor ? major >= 4 : strstr(answer, "HYDRA") != NULL) ||
            fail("%s is not the mpirun of Open MPI 4 or later, or of MPICH; it says: %.*s", path,
                 (int)strcspn(answer, "\n"), answer);
  free(answer);
  return ok;
}

/* CMake defines BUILD_MPIRUN as the mpirun that it has found, or as "". A relative path starts at
 * halayrun's folder. The last candidate is the Python package's own MPICH. */
static void list_candidates(strlist *paths) {
  const char *built = BUILD_MPIRUN;
  int own_folder = (int)(strrchr(own_path(), '/') + 1 - own_path());
  if (*built) strlist_add(paths, "%.*s%s", *built == '/' ? 0 : own_folder, own_path(), built);
  strlist dirs = {0};
  strlist_add_path_dirs(&dirs);
  for (size_t i = 0; i < dirs.count; i++) strlist_add(paths, "%s/mpirun", dirs.items[i]);
  strlist_clear(&dirs);
  strlist_add(paths, "%.*s../lib/mpich/bin/mpiexec.hydra", own_folder, own_path());
}

bool mpirun_find(const char *chosen, mpirun *result) {
  if (chosen) return try_mpirun(chosen, result);
  strlist paths = {0};
  list_candidates(&paths);
  bool is_found = false;
  for (size_t i = 0; i < paths.count && !is_found; i++)
    is_found = access(paths.items[i], X_OK) == 0 && try_mpirun(paths.items[i], result);
  strlist_clear(&paths);
  return is_found || fail("cannot find the mpirun of Open MPI or MPICH; give --mpirun PATH");
}

/* With these, mpirun would take itself for a rank, or the ranks would join the outer job. */
static const char outer_job_variables[] =
    "@(OMPI_@(COMM_WORLD_*|WORLD_*|UNIVERSE_SIZE|APP_CTX_NUM_PROCS|NUM_APP_CTX|FIRST_RANKS)|"
    "OMPI_MCA_@(ess|ess_base_*|pmix|initial_wdir|num_procs)|"
    "OMPI_MCA_orte_@(*_uri|*_session_dir|ess_*|launch|app_num|num_nodes|precondition_transports)|"
    "PMIX_@(ID|RANK|NAMESPACE|HOSTNAME|SERVER_*|DSTORE_*|GDS_MODULE)|PRTE_LAUNCHED|"
    "PMI_@(FD|PORT|ID|RANK|SIZE)|TORCHELASTIC_*|HALAYRUN_@(SNAPSHOT|SNAPSHOT_STORE|LOST_SNAPSHOT))";

void unset_outer_job_variables(void) {
  strlist names = {0};
  strlist_add_variable_names(&names, environ);
  for (size_t i = 0; i < names.count; i++)
    if (fnmatch(outer_job_variables, names.items[i], FNM_EXTMATCH) == 0) unsetenv(names.items[i]);
  strlist_clear(&names);
}
