#include "tests/support/job.h"

#include <ftw.h>
#include <mpi.h>
#include <stdio.h>

halay_context *context;
int rank, ranks;

int run_job(const struct CMUnitTest *tests, size_t count) {
  return run_job_on("cpu", tests, count);
}

int run_job_on(const char *device_name, const struct CMUnitTest *tests, size_t count) {
  setenv("CMOCKA_TEST_ABORT", "1", 1);
  setenv("HALAY_TIMEOUT_SECONDS", "60", 0);
  halay_status status =
      halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device_name}, &context);
  if (status == HALAY_ERROR_UNSUPPORTED && strstr(halay_last_error(), "cannot use the device")) {
    printf("skipped: %s\n", halay_last_error());
    return 77;
  }
  OK(status);
  rank = halay_rank(context);
  ranks = halay_size(context);
  if (rank != 0 && !freopen("/dev/null", "w", stdout)) return EXIT_FAILURE;
  int failures = _cmocka_run_group_tests("ranks", tests, count, NULL, NULL);
  OK(halay_shutdown(context));
  return failures != 0;
}

halay_context *context_of_first(int count) {
  MPI_Comm some = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < count ? 0 : MPI_UNDEFINED, rank, &some);
  if (some == MPI_COMM_NULL) return NULL;
  halay_context *made = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(some)}, &made));
  MPI_Comm_free(&some);
  return made;
}

void assert_same_on_all_ranks(uint64_t value) {
  uint64_t roots = value;
  MPI_Bcast(&roots, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
  assert_int_equal(value, roots);
}

void put_floats(halay_optimizer *optimizer, void *to, halay_dtype dtype, const float *values,
                int64_t length) {
  void *typed = zeros((size_t)length, sizeof *values);
  OK(halay_scale(NULL, (halay_array){typed, length, dtype},
                 (halay_array){(float *)values, length, HALAY_F32}, 1, NULL));
  OK(halay_upload(optimizer, to, typed, (size_t)length * (dtype == HALAY_F32 ? 4 : 2)));
  free(typed);
}

void get_floats(halay_optimizer *optimizer, float *values, const void *from, halay_dtype dtype,
                int64_t length) {
  void *typed = zeros((size_t)length, sizeof *values);
  OK(halay_download(optimizer, typed, from, (size_t)length * (dtype == HALAY_F32 ? 4 : 2)));
  OK(halay_scale(NULL, (halay_array){values, length, HALAY_F32},
                 (halay_array){typed, length, dtype}, 1, NULL));
  free(typed);
}

void scratch_make(char path[64]) {
  snprintf(path, 64, "scratch-XXXXXX");
  if (rank == 0) assert_non_null(mkdtemp(path));
  MPI_Bcast(path, 64, MPI_CHAR, 0, MPI_COMM_WORLD);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *depth) {
  (void)info;
  (void)kind;
  (void)depth;
  return remove(path);
}

void scratch_remove(const char *path) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) assert_int_equal(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

halay_optimizer *one_tensor(const char *name, int64_t length) {
  return one_typed_tensor(name, HALAY_F32, length, NULL);
}

halay_optimizer *one_typed_tensor(const char *name, halay_dtype dtype, int64_t length,
                                  const halay_optimizer_options *options) {
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, name, options, &optimizer));
  OK(halay_optimizer_add(optimizer, "w", dtype, &length, 1, NULL));
  OK(halay_optimizer_commit(optimizer));
  return optimizer;
}

float *weights_of(halay_optimizer *optimizer, const char *tensor) {
  return halay_param_data(halay_optimizer_find(optimizer, tensor));
}

float *grads_of(halay_optimizer *optimizer, const char *tensor) {
  return halay_param_grad(halay_optimizer_find(optimizer, tensor));
}
