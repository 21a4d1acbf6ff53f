#include "collectives/mpi/search.h"

#include "core/util.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define BUNDLED_FOLDER "/mpich/lib/"

static const struct {
  const char *name;
  mpi_abi abi;
} sonames[] = {{"libmpi.so.40", ABI_OPEN_MPI},
               {"libmpi.so.12", ABI_MPICH},
               {"libmpich.so.12", ABI_MPICH},
               {"libmpi_cray.so.12", ABI_MPICH}};

static bool is_suitable(mpi_abi abi, mpi_abi wanted) {
  return abi != ABI_ANY && (wanted == ABI_ANY || abi == wanted);
}

static bool is_running(void *library) {
  int (*initialized)(int *) = NULL;
  *(void **)&initialized = dlsym(library, "MPI_Initialized");
  int flag = 0;
  return initialized && initialized(&flag) == 0 && flag;
}

/* Finds an MPI that the program has loaded, even privately, as Python loads its extensions. */
static bool find_in_process(void **library) {
  *library = RTLD_DEFAULT;
  if (mpi_abi_of(*library) != ABI_ANY) return true;
  for (size_t i = 0; i < LENGTH(sonames); i++)
    if ((*library = dlopen(sonames[i].name, RTLD_NOW | RTLD_NOLOAD))) return true;
  return false;
}

/* ---- Each of these returns a handle from dlopen, or NULL. */

static void *open_if_suitable(const char *path, mpi_abi wanted) {
  void *library = *path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
  if (!library || !is_suitable(mpi_abi_of(library), wanted)) return NULL;
  /* Open MPI's plugins may need its symbols to be global. MPICH's stay local, so that they cannot
   * take the place of those of an MPI that the program loads later. */
  return mpi_abi_of(library) == ABI_OPEN_MPI ? dlopen(path, RTLD_NOW | RTLD_GLOBAL) : library;
}

/* With an empty prefix and folder, the dynamic loader searches its own path. */
static void *open_by_soname(const char *prefix, const char *folder, mpi_abi wanted) {
  void *library = NULL;
  for (size_t i = 0; !library && i < LENGTH(sonames); i++) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s%s%s", prefix, folder, sonames[i].name);
    if (is_suitable(sonames[i].abi, wanted)) library = open_if_suitable(path, wanted);
  }
  return library;
}

/* The Python package has an MPICH of its own, in a folder beside libhalay. */
static void *open_bundled(void) {
  Dl_info own;
  const char *slash = dladdr(sonames, &own) ? strrchr(own.dli_fname, '/') : NULL;
  if (!slash) return NULL;
  char folder[PATH_MAX];
  snprintf(folder, sizeof folder, "%.*s", (int)(slash - own.dli_fname), own.dli_fname);
  return open_by_soname(folder, BUNDLED_FOLDER, ABI_MPICH);
}

/* CMake defines BUILD_MPI_LIBRARY as the MPI that it has found, or as "". */
static void *open_installed(mpi_abi wanted) {
  void *library = open_if_suitable(BUILD_MPI_LIBRARY, wanted);
  return library ? library : open_by_soname("", "", wanted);
}

static void *open_without_launcher(mpi_abi wanted) {
  void *library = open_bundled();
  return library ? library : open_installed(wanted);
}

static void *open_for(const mpi_launcher *launcher) {
  char prefix[PATH_MAX];
  bool has_prefix = launcher_find_prefix(prefix);
  void *library = has_prefix ? open_by_soname(prefix, "/lib/", launcher->abi) : NULL;
  if (!library && has_prefix) library = open_by_soname(prefix, "/lib64/", launcher->abi);
  if (!library) library = open_installed(launcher->abi);
  return !library && launcher->abi == ABI_MPICH ? open_bundled() : library;
}

halay_status mpi_load_for_launcher(const mpi_launcher *launcher) {
  void *library = NULL;
  if (find_in_process(&library) &&
      (is_running(library) || is_suitable(mpi_abi_of(library), launcher ? launcher->abi : ABI_ANY)))
    return mpi_bind(library);
  library = launcher ? open_for(launcher) : open_without_launcher(ABI_ANY);
  if (library) return mpi_bind(library);
  if (!launcher)
    return FAIL(HALAY_ERROR_UNSUPPORTED, "halay_init: no MPI library can be loaded; install Open "
                                         "MPI or MPICH, or load your cluster's MPI module");
  return FAIL(HALAY_ERROR_UNSUPPORTED,
              "halay_init: %s is set, so an MPI launcher started this process, but its MPI library "
              "cannot be loaded; load that MPI's module, or start the job with halayrun",
              launcher->rank_variable);
}

halay_status mpi_load_mpich(void) {
  void *library = open_without_launcher(ABI_MPICH);
  if (library) return mpi_bind(library);
  return FAIL(HALAY_ERROR_UNSUPPORTED,
              "halay_init: a job without an MPI launcher needs MPICH's libmpi.so.12 or "
              "libmpich.so.12, which cannot be loaded; on Debian, install libmpich12");
}

bool mpi_is_another_running(void) {
  void *library = NULL;
  return find_in_process(&library) && is_running(library) &&
         dlsym(library, "MPI_Initialized") != *(void **)&mpi.Initialized;
}

/* Only the path tells, because the bundled library may also be found through its own mpiexec. */
bool mpi_is_bundled(void) {
  Dl_info library;
  return dladdr(*(void **)&mpi.Initialized, &library) &&
         strstr(library.dli_fname, "halay/lib" BUNDLED_FOLDER);
}
