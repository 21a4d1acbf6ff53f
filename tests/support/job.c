#include "tests/support/job.h"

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

halay_optimizer *one_tensor(const char *name, int64_t length) {
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, name, NULL, &optimizer));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, &length, 1, NULL));
  OK(halay_optimizer_commit(optimizer));
  return optimizer;
}

float *weights_of(halay_optimizer *optimizer, const char *tensor) {
  return halay_param_data(halay_optimizer_find(optimizer, tensor));
}

float *grads_of(halay_optimizer *optimizer, const char *tensor) {
  return halay_param_grad(halay_optimizer_find(optimizer, tensor));
}
