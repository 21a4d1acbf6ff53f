#include "launch/mpirun/mpirun.h"

#include "cli/errors.h"
#include "launch/common/process.h"
#include "launch/common/strings.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { VERSION_BYTES = 8192, VERSION_TIMEOUT_MS = 20000 };

/* libhalay has already loaded its MPI, and this function may be called before MPI_Init. */
static void *version_function(void) { return dlsym(RTLD_DEFAULT, "MPI_Get_library_version"); }

const char *mpi_library_version(void) {
  static char text[VERSION_BYTES] = "an unknown MPI";
  int (*get)(char *, int *) = NULL;
  *(void **)&get = version_function();
  int length = 0;
  if (get) get(text, &length);
  char *to = text;
  for (const char *from = text; *from && !strchr(",\n", *from); from++)
    if (!strchr(" \t", *from))
      *to++ = *from;
    else if (to > text && to[-1] != ' ')
      *to++ = ' ';
  *to = '\0';
  return text;
}

static bool is_open_mpi(void) { return strstr(mpi_library_version(), "Open MPI"); }

/* Open MPI answers "mpirun (Open MPI) 4.1.4", or "(OpenRTE)" under another name. */
static bool try_mpirun(const char *path, mpirun *result) {
  char *answer = process_capture((char *[]){(char *)path, "--version", NULL}, VERSION_TIMEOUT_MS);
  snprintf(result->path, sizeof result->path, "%s", path);
  const char *vendor = strstr(answer, "(Open");
  const char *number = vendor ? strchr(vendor, ')') : NULL;
  if (number) result->flavor = strtol(number + 1, NULL, 10) >= 5 ? OPEN_MPI_5 : OPEN_MPI_4;
  if (!number) result->flavor = HYDRA;
  bool ok = (is_open_mpi() ? number != NULL : strstr(answer, "HYDRA") != NULL) ||
            fail("%s is not the mpirun of %s, which Halay uses; it says: %.*s", path,
                 mpi_library_version(), (int)strcspn(answer, "\n"), answer);
  free(answer);
  return ok;
}

/* Lists bin/ in each directory above libmpi.so, since distributions nest that file at different
 * depths, and then the PATH. */
static void list_search_dirs(strlist *dirs) {
  char path[PATH_MAX];
  Dl_info library;
  if (dladdr(version_function(), &library) && realpath(library.dli_fname, path))
    for (char *slash = NULL; (slash = strrchr(path, '/')) && slash > path;) {
      *slash = '\0';
      strlist_add(dirs, "%s/bin", path);
    }
  strlist_add_path_dirs(dirs);
}

bool mpirun_find(const char *chosen, mpirun *result) {
  if (chosen) return try_mpirun(chosen, result);
  /* Debian gives each MPI's mpirun a name of its own, and plain mpirun may belong to either MPI. */
  const char *names[] = {is_open_mpi() ? "mpirun.openmpi" : "mpiexec.hydra", "mpirun"};
  strlist dirs = {0};
  list_search_dirs(&dirs);
  bool is_found = false;
  for (size_t i = 0; i < 2 * dirs.count && !is_found; i++) {
    char *path = format_string("%s/%s", dirs.items[i / 2], names[i % 2]);
    is_found = access(path, X_OK) == 0 && try_mpirun(path, result);
    free(path);
  }
  strlist_clear(&dirs);
  return is_found || fail("cannot find the mpirun of %s, which Halay uses; give --mpirun PATH",
                          mpi_library_version());
}
