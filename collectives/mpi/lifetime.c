#include "collectives/mpi/lifetime.h"

#include "collectives/mpi/monitor.h"
#include "collectives/mpi/search.h"
#include "collectives/mpi/start.h"
#include "core/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int users;
static pid_t starting_process;
static bool has_failed_to_start, has_own_pmi_server;
static char version[MPI_VERSION_BYTES];

bool mpi_is_finalized(void) {
  int finalized = 0;
  mpi.Finalized(&finalized);
  return finalized;
}

/* An MPICH that Halay serves itself is never finalized. That would need the program's allgather,
 * which may be gone by the time of the exit, and no launcher checks for MPI_Finalize. */
static void finalize_at_exit(int exit_status, void *unused) {
  (void)unused;
  /* A forked child inherits the handler but not the job. */
  if (getpid() != starting_process || mpi_is_finalized()) return;
  if (users == 0 && !has_own_pmi_server) mpi.Finalize();
  if (users > 0 && exit_status == EXIT_SUCCESS)
    log_write(&(logger){0}, HALAY_LOG_WARNING,
              "exiting without a successful halay_shutdown, which a launcher takes as a failure");
}

/* Keeps the first clause of MPI's text, with single spaces. */
static void read_version(void) {
  mpi.Get_library_version(version, &(int){0});
  char *to = version;
  for (const char *from = version; *from && !strchr(",\n", *from); from++)
    if (!strchr(" \t", *from))
      *to++ = *from;
    else if (to > version && to[-1] != ' ')
      *to++ = ' ';
  *to = '\0';
}

static halay_status load(const halay_options *given) {
  if (mpi.abi != ABI_ANY) return HALAY_OK;
  TRY(given->allgather ? mpi_load_mpich() : mpi_load_for_launcher(launcher_find()));
  read_version();
  return HALAY_OK;
}

static halay_status start(const halay_options *given, start_waiter waiter) {
  if (given->allgather && mpi.abi != ABI_MPICH)
    return FAIL(HALAY_ERROR_ORDER, "halay_init: allgather needs MPICH, but Halay has loaded %s",
                version);
  halay_status status = given->allgather ? mpi_start_with_allgather(given, waiter)
                                         : mpi_start_under_launcher(launcher_find(), waiter);
  has_failed_to_start = status != HALAY_OK;
  TRY(status);
  has_own_pmi_server = given->allgather != NULL;
  starting_process = getpid();
  on_exit(finalize_at_exit, NULL);
  return HALAY_OK;
}

static halay_status ensure_started(const halay_options *given, start_waiter waiter) {
  if (has_failed_to_start)
    return FAIL(HALAY_ERROR_ORDER, "halay_init: MPI has failed to start, and cannot try again");
  if (mpi_is_finalized())
    return FAIL(HALAY_ERROR_ORDER, "halay_init: MPI has been finalized and cannot start again");
  if (given->mpi_comm != 0 && mpi_is_another_running())
    return FAIL(HALAY_ERROR_ORDER,
                "halay_init: mpi_comm belongs to another MPI than %s, which an earlier halay_init "
                "has loaded",
                version);
  int started = 0;
  mpi.Initialized(&started);
  if (started) return HALAY_OK;
  if (given->mpi_comm == 0) return start(given, waiter);
  return FAIL(HALAY_ERROR_ORDER, "halay_init: mpi_comm is given, but MPI has not been started");
}

halay_status mpi_acquire(const halay_options *given, start_waiter waiter) {
  pthread_mutex_lock(&start_lock);
  signal_handlers handlers;
  signal_handlers_save(&handlers);
  halay_status status = load(given);
  signal_handlers_restore(&handlers);
  if (status == HALAY_OK) status = ensure_started(given, waiter);
  signal_handlers_restore(&handlers);
  if (mpi.abi == ABI_MPICH) unlink_mpich_shared_memory();
  if (status == HALAY_OK && users++ == 0) monitor_set_needed(true);
  pthread_mutex_unlock(&start_lock);
  return status;
}

void mpi_release(void) {
  if (--users == 0) monitor_set_needed(false);
}

bool mpi_allows_threads(void) {
  int level = 0;
  mpi.Query_thread(&level);
  return level == THREAD_MULTIPLE;
}

const char *mpi_version(void) { return version; }
