#include "collectives/mpi/lifetime.h"

#include "core/log.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int users;
static pid_t starting_process;

bool mpi_is_finalized(void) {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized;
}

static void finalize_at_exit(int exit_status, void *unused) {
  (void)unused;
  /* A forked child inherits the handler but not the job. */
  if (getpid() != starting_process || mpi_is_finalized()) return;
  if (users == 0)
    MPI_Finalize();
  else if (exit_status == EXIT_SUCCESS)
    log_write(&(logger){0}, HALAY_LOG_WARNING,
              "exiting without a successful halay_shutdown, which a launcher takes as a failure");
}

static halay_status ensure_started(bool may_start) {
  if (mpi_is_finalized())
    return FAIL(HALAY_ERROR_ORDER, "halay_init: MPI has been finalized and cannot start again");
  int started = 0;
  MPI_Initialized(&started);
  if (started) return HALAY_OK;
  if (!may_start)
    return FAIL(HALAY_ERROR_ORDER, "halay_init: mpi_comm is given, but MPI has not been started");

  /* With no launcher, Open MPI 4 would otherwise fork a daemon, which in turn insists on ssh. */
  setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
  int granted = 0;
  int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &granted);
  if (code != MPI_SUCCESS)
    return FAIL(HALAY_ERROR_TRANSPORT, "halay_init: MPI_Init_thread failed with code %d", code);
  starting_process = getpid();
  on_exit(finalize_at_exit, NULL);
  return HALAY_OK;
}

halay_status mpi_acquire(bool may_start) {
  pthread_mutex_lock(&start_lock);
  halay_status status = ensure_started(may_start);
  if (status == HALAY_OK) users++;
  pthread_mutex_unlock(&start_lock);
  return status;
}

void mpi_release(void) { users--; }

bool mpi_allows_threads(void) {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}
