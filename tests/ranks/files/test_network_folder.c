/* Checkpoints in three hard settings: each rank is a separate NFS client, the file system has no
 * locks, or MPI's thread level allows Halay no thread. */
#include "core/os/files.h"
#include "core/util.h"
#include "tests/support/job.h"
#include "tests/support/wrap.h"

#include <fcntl.h>
#include <glob.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- A simulated NFS client. It caches that a name is missing, and here the entry never expires:
 * only the client's own attempt to create the name clears it. A lock on a folder does not reach the
 * other clients. */

enum { MAX_MISSING = 256, PATH_BYTES = 512 };

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static char missing[MAX_MISSING][PATH_BYTES];
static int missing_count;
static bool has_locks = true, has_mpi_threads = true;

static bool is_hidden(const char *path, bool makes_it) {
  bool is_found = false;
  pthread_mutex_lock(&cache_lock);
  for (int i = 0; i < missing_count; i++) {
    size_t length = strlen(missing[i]);
    if (length == 0 || strncmp(path, missing[i], length) != 0) continue;
    if (makes_it && !path[length])
      missing[i][0] = '\0';
    else
      is_found |= !path[length] || path[length] == '/';
  }
  pthread_mutex_unlock(&cache_lock);
  if (is_found) errno = ENOENT;
  return is_found;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_access(const char *path, int mode);

static int remember(const char *path, int result) {
  if (result >= 0 || errno != ENOENT) return result;
  pthread_mutex_lock(&cache_lock);
  assert_true(missing_count < MAX_MISSING);
  char *first = missing[missing_count++];
  snprintf(first, PATH_BYTES, "%s", path);
  /* The lookup ended at the first name on the path that is missing. */
  for (char *end = strchr(first + 1, '/'); end; end = strchr(end + 1, '/')) {
    *end = '\0';
    if (__real_access(first, F_OK) != 0) break;
    *end = '/';
  }
  pthread_mutex_unlock(&cache_lock);
  errno = ENOENT;
  return result;
}

int __wrap_access(const char *path, int mode);
int __wrap_access(const char *path, int mode) {
  return is_hidden(path, false) ? -1 : remember(path, __real_access(path, mode));
}
WRAP(int, stat, (const char *path, struct stat *info)) {
  return is_hidden(path, false) ? -1 : remember(path, __real_stat(path, info));
}
WRAP(int, open, (const char *path, int flags, mode_t mode)) {
  return is_hidden(path, flags & O_CREAT) ? -1 : remember(path, __real_open(path, flags, mode));
}
WRAP(int, mkdir, (const char *path, mode_t mode)) {
  return is_hidden(path, true) ? -1 : __real_mkdir(path, mode);
}
WRAP(int, flock, (int file, int operation)) {
  struct stat info;
  errno = ENOSYS;
  if (!has_locks) return -1;
  return fstat(file, &info) == 0 && S_ISDIR(info.st_mode) ? 0 : __real_flock(file, operation);
}
WRAP(bool, mpi_allows_threads, (void)) { return has_mpi_threads && __real_mpi_allows_threads(); }
/* NOLINTEND(bugprone-reserved-identifier) */

static char scratch[64], folder[PATH_BYTES];

static halay_checkpoints *open_job(halay_context *ctx, halay_optimizer **optimizer) {
  halay_checkpoints *checkpoints = NULL;
  OK(halay_optimizer_create(ctx, "adamw", NULL, optimizer));
  OK(halay_optimizer_add(*optimizer, "w", HALAY_F32, (int64_t[]){9000}, 1, NULL));
  OK(halay_optimizer_commit(*optimizer));
  OK(halay_checkpoints_open(*optimizer, folder, NULL, &checkpoints));
  OK(halay_checkpoints_load(checkpoints, NULL, &(bool){false}));
  return checkpoints;
}

static void name_new_folder(void) {
  char here[PATH_BYTES / 2];
  scratch_make(scratch);
  assert_non_null(getcwd(here, sizeof here));
  snprintf(folder, sizeof folder, "%s/%s/new/run", here, scratch);
}

/* glob is not wrapped, so this sees the folder as the NFS server has it. */
static int count_checkpoints(void) {
  char pattern[2 * PATH_BYTES];
  glob_t found = {0};
  snprintf(pattern, sizeof pattern, "%s/checkpoint-*", folder);
  int count = glob(pattern, 0, NULL, &found) == 0 ? (int)found.gl_pathc : 0;
  globfree(&found);
  MPI_Bcast(&count, 1, MPI_INT, 0, MPI_COMM_WORLD);
  return count;
}

/* A checkpoint must appear though no call waits for it. A background thread completes it, or,
 * without MPI threads, a later step does. */
static void save_twice_and_resume(void) {
  halay_optimizer *optimizer = NULL;
  name_new_folder();
  assert_false(path_exists(folder));
  MPI_Barrier(MPI_COMM_WORLD);
  halay_checkpoints *checkpoints = open_job(context, &optimizer);
  int64_t saved = 0;
  for (int saves = 1; saves <= 2; saves++) {
    OK(halay_step(optimizer, NULL));
    OK(halay_checkpoints_save(checkpoints));
    saved = halay_optimizer_steps_taken(optimizer);
    for (int polls = 0; count_checkpoints() < saves; polls++) {
      assert_true(polls < 20000);
      nap(0.003);
      if (!has_mpi_threads) OK(halay_step(optimizer, NULL));
    }
  }
  OK(halay_optimizer_destroy(optimizer));
  open_job(context, &optimizer);
  assert_int_equal(halay_optimizer_steps_taken(optimizer), saved);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(scratch);
}

TEST(a_new_folder_opens_and_a_save_appears_once_written) { save_twice_and_resume(); }

TEST(without_mpi_threads_a_save_appears_in_a_later_step) {
  has_mpi_threads = false;
  save_twice_and_resume();
  has_mpi_threads = true;
}

TEST(a_second_job_is_refused_with_locks_or_without) {
  halay_context *second_context = context_of_first(ranks);
  for (int has = 0; has < 2; has++) {
    halay_optimizer *first = NULL;
    halay_optimizer *second = NULL;
    has_locks = has;
    name_new_folder();
    halay_checkpoints *firsts = open_job(context, &first);
    halay_checkpoints *seconds = open_job(second_context, &second);
    OK(halay_step(first, NULL));
    if (has_locks)
      FAILS(halay_step(second, NULL), HALAY_ERROR_FILE, "another job is saving to");
    else
      OK(halay_step(second, NULL));
    OK(halay_checkpoints_save(firsts));
    OK(halay_checkpoints_wait(firsts));
    if (!has_locks) {
      OK(halay_checkpoints_save(seconds));
      FAILS(halay_checkpoints_wait(seconds), HALAY_ERROR_FILE, "another job has saved checkpoint-");
    }
    OK(halay_checkpoints_load(seconds, NULL, NULL));
    assert_int_equal(count_checkpoints(), 1);
    OK(halay_optimizer_destroy(first));
    OK(halay_optimizer_destroy(second));
    scratch_remove(scratch);
  }
  OK(halay_shutdown(second_context));
}

TEST(a_folder_that_the_ranks_do_not_share_is_refused_before_training) {
  halay_optimizer *optimizer = NULL;
  name_new_folder();
  if (rank == 1) folder[strlen(folder) - 1] = 'm';
  open_job(context, &optimizer);
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_FILE, "a file system that all ranks share");
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(scratch);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_new_folder_opens_and_a_save_appears_once_written),
      cmocka_unit_test(without_mpi_threads_a_save_appears_in_a_later_step),
      cmocka_unit_test(a_second_job_is_refused_with_locks_or_without),
      cmocka_unit_test(a_folder_that_the_ranks_do_not_share_is_refused_before_training),
  };
  return run_job(tests, COUNT(tests));
}
