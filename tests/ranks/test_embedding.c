/* A program that starts MPI itself and gives Halay a communicator for a part of the job. */
#include "runtime/context.h"
#include "tests/support/job.h"

#include <mpi.h>

TEST(the_context_reports_its_rank_and_host) {
  int world_rank = -1;
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  assert_int_equal(rank, world_rank);
  assert_int_equal(halay_local_rank(context), rank);
  assert_int_equal(halay_local_size(context), ranks);
  assert_int_equal(halay_host_count(context), 1);
  assert_false(halay_allows_threads(context));
  assert_string_equal(halay_transport_name(context), ranks > 1 ? "shared-memory" : "none");
}

/* Returns the mean of `value` over the communicator, as a step finds it. */
static float average_over(MPI_Comm comm, const char *transport, float value) {
  halay_context *part = NULL;
  halay_optimizer *optimizer = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(comm),
                                 .transport = transport},
                &part));
  OK(halay_optimizer_create(part, "sgd", NULL, &optimizer));
  OK(halay_optimizer_set(optimizer, "lr", 1));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, (int64_t[]){9000}, 1, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_optimizer_broadcast(optimizer, 0));
  grads_of(optimizer, "w")[8999] = value;
  OK(halay_step(optimizer, NULL));
  float mean = -weights_of(optimizer, "w")[8999];
  OK(halay_shutdown(part));
  return mean;
}

TEST(halves_of_a_job_train_apart_and_the_programs_own_messages_are_undisturbed) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  int half_rank = 0;
  int half_size = 0;
  MPI_Comm_rank(half, &half_rank);
  MPI_Comm_size(half, &half_size);
  int received = -1;
  int arrived = 0;
  MPI_Request wildcard = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &wildcard);

  double mean_rank = rank % 2 + half_size - 1;
  NEAR(average_over(half, "auto", (float)rank), mean_rank, 1e-6);
  NEAR(average_over(half, "messages", (float)rank), mean_rank, 1e-6);

  MPI_Test(&wildcard, &arrived, MPI_STATUS_IGNORE);
  assert_false(arrived);
  MPI_Send(&rank, 1, MPI_INT, half_rank, 0, half);
  MPI_Wait(&wildcard, MPI_STATUS_IGNORE);
  assert_int_equal(received, rank);
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(half, &handler);
  assert_true(handler == MPI_ERRORS_ARE_FATAL);
  MPI_Errhandler_free(&handler);
  MPI_Comm_free(&half);
}

/* main calls MPI_Init, which gives MPI_THREAD_SINGLE, so the engine has no thread. */
TEST(without_threads_operations_advance_inside_halays_calls) {
  int32_t values[] = {1, 2};
  halay_handle *handles[2];
  for (int i = 0; i < 2; i++) {
    int which = (i + rank) % 2;
    halay_op op = {HALAY_OP_DEFAULTS, .name = which ? "b" : "a", .dtype = HALAY_I32,
                   .output = &values[which]};
    OK(halay_submit(context, &op, 1, &handles[which]));
  }
  for (bool is_done = false; !is_done;) OK(halay_poll(handles[0], &is_done));
  OK(halay_wait(handles[1]));
  assert_int_equal(values[0] + values[1], 3 * ranks);
  assert_false(context->engine->has_thread);
  for (int i = 0; i < 2; i++) halay_handle_free(handles[i]);
}

TEST(a_bad_communicator_is_refused) {

  halay_context *made = NULL;
  FAILS(
      halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(MPI_COMM_NULL)},
                 &made),
      HALAY_ERROR_ARGUMENT, "MPI_COMM_NULL");
  FAILS(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = (intptr_t)&made}, &made),
        HALAY_ERROR_ARGUMENT, "MPI_Comm_c2f");
}

TEST(options_of_a_bad_size_still_involve_only_their_communicator) {
  if (rank != 0) return;
  halay_context *made = NULL;
  FAILS(halay_init(&(halay_options){.mpi_comm = MPI_Comm_c2f(MPI_COMM_SELF)}, &made),
        HALAY_ERROR_ARGUMENT, "size is 0");
}

TEST(a_list_of_ranks_forms_a_context_in_its_order) {
  halay_context *part = NULL;
  halay_options options = {HALAY_OPTIONS_DEFAULTS, .ranks = (int[]){ranks - 1, 0},
                           .rank_count = ranks > 1 ? 2 : 1};
  if (rank == 0 || rank == ranks - 1) {
    OK(halay_init(&options, &part));
    assert_int_equal(halay_rank(part), rank < ranks - 1);
    assert_int_equal(halay_size(part), options.rank_count);
    OK(halay_shutdown(part));
    options.size = 0;
    FAILS(halay_init(&options, &part), HALAY_ERROR_ARGUMENT, "halay_options.size is 0");
    options.size = sizeof options;
  } else {
    FAILS(halay_init(&options, &part), HALAY_ERROR_ARGUMENT, "is not among the ranks");
  }
  options.rank_count = 2;
  options.ranks = (int[]){0, 0};
  FAILS(halay_init(&options, &part), HALAY_ERROR_ARGUMENT, "ranks has 0 twice");
  options.ranks = (int[]){0, ranks};
  FAILS(halay_init(&options, &part), HALAY_ERROR_ARGUMENT, "but the ranks are 0 to");
}

TEST(held_memory_outlives_its_context) {
  static const char *const names[] = {"shared-memory", "messages"};
  for (size_t i = 0; i < 2 * COUNT(names); i++) {
    halay_context *own = NULL;
    halay_optimizer *optimizer = NULL;
    halay_param *param = NULL;
    halay_hold *hold = NULL;
    int64_t length = i < COUNT(names) ? 10 : 1 << 20;
    OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .transport = names[i % 2]}, &own));
    OK(halay_optimizer_create(own, "sgd", NULL, &optimizer));
    OK(halay_optimizer_add(optimizer, "w", HALAY_F32, &length, 1, &param));
    FAILS(halay_param_hold(param, &hold), HALAY_ERROR_ORDER, "has not been committed");
    OK(halay_optimizer_commit(optimizer));
    OK(halay_param_hold(param, &hold));
    float *last = (float *)halay_param_grad(param) + length - 1;
    *last = 7;
    OK(halay_shutdown(own));
    NEAR(*last, 7, 0);
    halay_hold_release(hold);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_context_reports_its_rank_and_host),
      cmocka_unit_test(halves_of_a_job_train_apart_and_the_programs_own_messages_are_undisturbed),
      cmocka_unit_test(without_threads_operations_advance_inside_halays_calls),
      cmocka_unit_test(a_bad_communicator_is_refused),
      cmocka_unit_test(a_list_of_ranks_forms_a_context_in_its_order),
      cmocka_unit_test(held_memory_outlives_its_context),
      cmocka_unit_test(options_of_a_bad_size_still_involve_only_their_communicator),
  };

  halay_context *without_mpi = NULL;
  FAILS(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = 1}, &without_mpi),
        HALAY_ERROR_ORDER, "MPI has not been started");
  MPI_Init(NULL, NULL);
  int failed = run_job(tests, COUNT(tests));
  /* This aborts unless Halay has left MPI running. */
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
  FAILS(halay_init(NULL, &without_mpi), HALAY_ERROR_ORDER, "MPI has been finalized");
  return failed;
}
