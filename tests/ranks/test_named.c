/* Named collectives, case by case. The argument is the device. */
#include "core/util.h"
#include "runtime/context.h"
#include "tests/support/tensors.h"

#include <dlpack/dlpack.h>
#include <mpi.h>
#include <stdio.h>
#include <sys/resource.h>

static const char *device_name = "cpu";

static bool is_last(void) { return rank == ranks - 1; }

/* Runs the operation in place, on the job's device. */
static halay_status run_on(halay_op op, double *values, int64_t length) {
  op.size = sizeof op;
  op.name = op.name ? op.name : "x";
  op.on_gpu = job_has_gpu();
  op.shape = &length;
  op.ndim = 1;
  op.output = tensor_allocate(op.on_gpu, (size_t)length);
  tensor_write(op.on_gpu, op.output, op.dtype, values, (size_t)length);
  halay_status status = halay_run(context, &op, 1);
  if (status == HALAY_OK) tensor_read(op.on_gpu, op.output, op.dtype, values, (size_t)length);
  tensor_free(op.on_gpu, op.output);
  return status;
}

TEST(sixteen_bit_sums_are_taken_in_float32) {
  double extremes[] = {40000, 0x1p-24};
  OK(run_on((halay_op){.dtype = HALAY_F16, .reduction = HALAY_AVERAGE}, extremes, 2));
  NEAR(extremes[0], 40000, 0);
  NEAR(extremes[1], 0x1p-24, 0);
  double uneven_term = rank == 0 ? 256 : rank < 3;
  OK(run_on((halay_op){.dtype = HALAY_BF16}, &uneven_term, 1));
  NEAR(uneven_term, ranks < 3 ? 256 : 258, 0);
  /* With compression, this value fits in float16 only because of the prescale. */
  double large = 0x1p20;
  OK(run_on((halay_op){.compression = HALAY_COMPRESS_F16, .prescale = 0x1p-10, .postscale = 0x1p10},
            &large, 1));
  NEAR(large, ranks * 0x1p20, 0);
}

TEST(min_and_max_keep_a_nan_and_averages_of_integers_do_not_wrap) {
  for (halay_reduction reduction = HALAY_MIN; reduction <= HALAY_MAX; reduction++) {
    double values[] = {rank == 0 ? NAN : 1, is_last() ? NAN : 1};
    OK(run_on((halay_op){.reduction = reduction}, values, 2));
    assert_true(isnan(values[0]) && isnan(values[1]));
  }
  double bytes[] = {127, -128, -(rank == 0)};
  OK(run_on((halay_op){.dtype = HALAY_I8, .reduction = HALAY_AVERAGE}, bytes, 3));
  NEAR(bytes[0], 127, 0);
  NEAR(bytes[1], -128, 0);
  NEAR(bytes[2], -(ranks == 1), 0);
}

TEST(a_tensor_longer_than_the_scratch_is_reduced_in_pieces) {
  const int64_t length = 2200000;
  double *values = zeros((size_t)length, sizeof *values);
  for (int64_t i = 0; i < length; i++) values[i] = (double)(i % 1001 + rank);
  OK(run_on((halay_op){.dtype = HALAY_F64, .reduction = HALAY_MAX}, values, length));
  for (int64_t i = 0; i < length; i++) NEAR(values[i], (double)(i % 1001 + ranks - 1), 0);
  free(values);
}

TEST(a_difference_is_named_on_all_ranks_and_the_next_operation_works) {
  static const struct {
    halay_op usual, odd;
    int64_t odd_length;
    const char *text;
  } cases[] = {
      {{0}, {0}, 3, "'x': rank 0 has an allreduce (sum) of float32 [2]*, but rank * float32 [3]"},
      {{0}, {.dtype = HALAY_I32}, 2, "float32 [2]*int32 [2]"},
      {{0}, {.reduction = HALAY_MAX}, 2, "(sum)*(max)"},
      {{0}, {.postscale = 0.5}, 2, "but*postscale 0.5"},
      {{0}, {.kind = HALAY_BROADCAST}, 2, "an allreduce*a broadcast from rank 0"},
      {{.kind = HALAY_BROADCAST},
       {.kind = HALAY_BROADCAST, .root = 1},
       2,
       "from rank 0*from rank 1"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    double values[3] = {1, 1, 1};
    if (ranks > 1)
      FAILS(run_on(is_last() ? cases[i].odd : cases[i].usual, values,
                   is_last() ? cases[i].odd_length : 2),
            HALAY_ERROR_MISMATCH, cases[i].text);
    OK(run_on((halay_op){0}, values, 2));
    NEAR(values[1], ranks, 0);
  }
  const halay_op two[] = {{HALAY_OP_DEFAULTS, HALAY_BARRIER, .name = "g"},
                          {HALAY_OP_DEFAULTS, .kind = HALAY_BARRIER}};
  if (ranks > 1)
    FAILS(halay_run(context, two, 1 + is_last()), HALAY_ERROR_MISMATCH,
          "a group of 1*a group of 2");
}

TEST(one_ranks_small_output_fails_on_all) {
  float input = 1;
  float output[8];
  halay_op op = {HALAY_OP_DEFAULTS,
                 .kind = HALAY_ALLGATHER,
                 .name = "x",
                 .input = &input,
                 .output = output,
                 .output_bytes = is_last() ? 3 : sizeof output,
                 .shape = (int64_t[]){1},
                 .ndim = 1};
  FAILS(halay_run(context, &op, 1), HALAY_ERROR_ARGUMENT,
        "allgather 'x': the result has * bytes, but output_bytes is 3");
  OK(halay_barrier(context, "barrier"));
}

TEST(bad_operations_are_refused_at_once) {
  static float memory[8];
  static const int64_t shape[] = {5};
  static const int64_t too_many[64] = {6};
  static const struct {
    halay_op op;
    const char *text;
  } cases[] = {{{.kind = 9}, "the kind 9"},
               {{.dtype = 99}, "the dtype 99"},
               {{.reduction = 7}, "the reduction 7"},
               {{.prescale = INFINITY}, "not finite"},
               {{.dtype = HALAY_BOOL, .reduction = HALAY_AVERAGE}, "bool has no average"},
               {{.dtype = HALAY_I32, .compression = HALAY_COMPRESS_F16}, "can be compressed"},
               {{.kind = HALAY_BROADCAST, .root = 99}, "its root, rank 99"},
               {{.kind = HALAY_BROADCAST, .reduction = HALAY_MAX}, "reduces nothing"},
               {{.kind = HALAY_ALLGATHER}, "its input is NULL"},
               {{.kind = HALAY_ALLTOALL, .splits = too_many, .input = memory},
                "'bad': its splits do not add up"},
               {{.input = memory + 1}, "overlap"},
               {{.on_gpu = true}, "on_gpu"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    halay_op op = cases[i].op;
    op.size = sizeof op;
    op.name = "bad";
    op.output = memory;
    op.shape = shape;
    op.ndim = 1;

    FAILS(halay_run(context, &op, 1), HALAY_ERROR_ARGUMENT, cases[i].text);
  }
  FAILS(halay_run(context,
                  &(halay_op){HALAY_OP_DEFAULTS, .name = "flat", .output = memory, .shape = shape},
                  1),
        HALAY_ERROR_ARGUMENT, "has a shape, but its ndim is 0");
  FAILS(halay_allreduce(context, "", memory, 1, HALAY_F32, HALAY_SUM), HALAY_ERROR_ARGUMENT,
        "needs a name");
  FAILS(halay_broadcast(context, "n", memory, -1, HALAY_F32, 0), HALAY_ERROR_ARGUMENT,
        "halay_broadcast: 'n': dimension 0 * negative");
  halay_process_set *set = NULL;
  FAILS(halay_process_set_add(context, &ranks, 1, &set), HALAY_ERROR_ARGUMENT, "there is no rank");
  if (ranks > 1)
    FAILS(halay_process_set_add(context, &rank, 1, &set), HALAY_ERROR_MISMATCH,
          "rank 0 has member 0, but rank 1 has member 1");
}

static halay_op barrier_named(const char *name) {
  return (halay_op){HALAY_OP_DEFAULTS, .kind = HALAY_BARRIER, .name = name};
}

TEST(a_pending_name_is_refused_and_progress_needs_no_call) {
  halay_op op = barrier_named("once");
  halay_handle *handle = NULL;
  if (rank == 0) OK(halay_submit(context, &op, 1, &handle));
  if (rank == 0 && ranks > 1)
    FAILS(halay_run(context, &op, 1), HALAY_ERROR_ORDER, "'once' is already pending");
  MPI_Barrier(MPI_COMM_WORLD);
  /* Rank 0 waits in MPI_Barrier meanwhile, so only its engine thread can complete the operation. */
  if (rank != 0) OK(halay_run(context, &op, 1));
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) OK(halay_wait(handle));
  halay_handle_free(handle);
}

static int32_t chained;

static void end_chain(void *user, halay_handle *handle, halay_status status) {
  (void)handle;
  OK(status);
  *(_Atomic int *)user = chained + 1;
}

static void chain(void *user, halay_handle *handle, halay_status status) {
  halay_op_result result = {HALAY_OP_RESULT_DEFAULTS};
  OK(status);
  OK(halay_result(handle, 0, &result));
  chained = ((int32_t *)result.output)[result.rows - 1];
  FAILS(halay_barrier(context, "inner"), HALAY_ERROR_ORDER,
        "the callback of 'gather' may wait only");
  FAILS(halay_join(context, NULL), HALAY_ERROR_ORDER, "the callback of 'gather' may wait only");
  halay_op next = {HALAY_OP_DEFAULTS,  .name = "gather",     .dtype = HALAY_I32,
                   .output = &chained, .on_done = end_chain, .user = user};
  OK(halay_submit(context, &next, 1, NULL));
}

TEST(a_callback_may_read_its_result_and_use_its_name_again) {
  _Atomic int outcome = 0;
  halay_op op = {HALAY_OP_DEFAULTS,  .kind = HALAY_ALLGATHER, .name = "gather",
                 .dtype = HALAY_I32, .input = &rank,          .shape = (int64_t[]){1},
                 .ndim = 1,          .on_done = chain,        .user = (void *)&outcome};
  OK(halay_submit(context, &op, 1, NULL));
  while (outcome == 0) nap(1e-3);
  assert_int_equal(outcome, ranks * (ranks - 1) + 1);
}

TEST(removing_a_process_set_or_shutting_down_fails_its_pending_operations) {
  halay_context *own = NULL;
  halay_process_set *sets[2];
  halay_handle *handle = NULL;
  int members[] = {ranks - 1, 0};
  OK(halay_init(NULL, &own));
  for (int i = 0; i < 2; i++) OK(halay_process_set_add(own, members, ranks > 1 ? 2 : 1, &sets[i]));
  halay_op op = barrier_named("lonely");
  op.process_set = sets[0];
  if (rank == 0) OK(halay_submit(own, &op, 1, &handle));
  if (rank != 0 && !is_last())
    FAILS(halay_run(own, &op, 1), HALAY_ERROR_ARGUMENT, "is not in the process set");
  OK(halay_process_set_remove(sets[0]));
  if (rank == 0 && ranks > 1)
    FAILS(halay_wait(handle), HALAY_ERROR_MISMATCH, "barrier 'lonely' needs rank * which has left");
  halay_handle_free(handle);
  op.process_set = sets[1];
  if (rank == 0 && ranks > 1) FAILS(halay_run(own, &op, 1), HALAY_ERROR_MISMATCH, "halay_shutdown");
  OK(halay_shutdown(own));
}

TEST(a_repeated_step_costs_one_short_message_and_new_names_do_not_pile_up) {
  enum { NAMES = 500 };
  const process_set *global_set = context->engine->global_set;
  static halay_handle *handles[NAMES];
  char name[32];
  for (int repeat = 0; repeat < 140; repeat++) {
    /* Holding the progress lock keeps the burst in one round. */
    pthread_mutex_lock(&context->engine->progress_lock);
    for (int i = 0; i < NAMES; i++) {
      snprintf(name, sizeof name, "%d of %d", i, repeat < 2 ? 0 : repeat);
      halay_op op = barrier_named(name);
      OK(halay_submit(context, &op, 1, &handles[i]));
    }
    pthread_mutex_unlock(&context->engine->progress_lock);
    for (int i = 0; i < NAMES; i++) {
      OK(halay_wait(handles[i]));
      halay_handle_free(handles[i]);
    }
    pthread_mutex_lock(&context->engine->progress_lock);
    if (repeat < 2)
      assert_int_equal(round_own_message(global_set->round)->bytes < 100, repeat == 1);
    assert_true(global_set->op_table.by_number.count <= (1 << 16) + NAMES);
    pthread_mutex_unlock(&context->engine->progress_lock);
  }
}

TEST(dlpack_tensors_are_accepted_if_dense) {
  int16_t values[7] = {0, 1, 2, 3, 4, 5, 6};
  DLTensor tensor = {
      values, {kDLCPU, 0}, 3, {kDLInt, 16, 1}, (int64_t[]){2, 1, 3}, (int64_t[]){3, 99, 1}, 2};
  halay_op op = {HALAY_OP_DEFAULTS, .name = "x"};
  OK(halay_op_from_dlpack(&op, NULL, &tensor));
  OK(halay_run(context, &op, 1));
  assert_int_equal(values[6], 6 * ranks);
  tensor.strides = (int64_t[]){1, 1, 2};
  FAILS(halay_op_from_dlpack(&op, &tensor, NULL), HALAY_ERROR_ARGUMENT,
        "the input is not dense in dimension 2");
  tensor.strides = NULL;
  tensor.dtype.code = kDLComplex;
  FAILS(halay_op_from_dlpack(&op, &tensor, NULL), HALAY_ERROR_ARGUMENT, "type code 5");
}

static long wakeups(void) {
  struct rusage used;
  getrusage(RUSAGE_SELF, &used);
  return used.ru_nvcsw + used.ru_nivcsw;
}

TEST(an_idle_job_sleeps) {
  halay_op op = barrier_named("x");
  OK(halay_submit(context, &op, 1, NULL));
  OK(halay_barrier(context, "barrier"));
  nap(0.05);

  long before = wakeups();
  clock_t began = clock();
  nap(0.5);
  assert_in_range(wakeups() - before, 0, 20);
  assert_in_range(clock() - began, 0, CLOCKS_PER_SEC / 200);
}

typedef struct own_output {
  halay_context *ctx;
  int32_t values[64];
  size_t bytes;
  bool is_full;
} own_output;

static void *allocate_own_output(size_t bytes, void *user) {
  own_output *self = user;
  FAILS(halay_barrier(self->ctx, "inside"), HALAY_ERROR_ORDER, "allocate_output of 'x' may not");
  self->bytes = bytes;
  return self->is_full ? NULL : self->values;
}

TEST(the_caller_may_allocate_an_output_once_its_size_is_known) {
  own_output own = {context, .is_full = rank == ranks - 1};
  const int32_t input[] = {rank, rank, rank, rank};
  halay_op op = {HALAY_OP_DEFAULTS, .kind = HALAY_ALLGATHER,
                 .name = "x",       .dtype = HALAY_I32,
                 .input = input,    .shape = (int64_t[]){rank + 1},
                 .ndim = 1,         .allocate_output = allocate_own_output,
                 .user = &own};
  FAILS(halay_run(context, &op, 1), HALAY_ERROR_RESOURCE, "allocate_output has no");
  own.is_full = false;
  OK(halay_run(context, &op, 1));
  assert_int_equal(own.bytes, (size_t)(ranks * (ranks + 1) / 2) * sizeof(int32_t));
  for (int from = 0, at = 0; from < ranks; from++)
    for (int row = 0; row <= from; row++) assert_int_equal(own.values[at++], from);
  own.bytes = 1;
  op.shape = (int64_t[]){0};
  OK(halay_run(context, &op, 1));
  assert_int_equal(own.bytes, 1);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_caller_may_allocate_an_output_once_its_size_is_known),
      cmocka_unit_test(sixteen_bit_sums_are_taken_in_float32),
      cmocka_unit_test(min_and_max_keep_a_nan_and_averages_of_integers_do_not_wrap),
      cmocka_unit_test(a_tensor_longer_than_the_scratch_is_reduced_in_pieces),
      cmocka_unit_test(a_difference_is_named_on_all_ranks_and_the_next_operation_works),
      cmocka_unit_test(one_ranks_small_output_fails_on_all),
      cmocka_unit_test(bad_operations_are_refused_at_once),
      cmocka_unit_test(a_pending_name_is_refused_and_progress_needs_no_call),
      cmocka_unit_test(a_callback_may_read_its_result_and_use_its_name_again),
      cmocka_unit_test(removing_a_process_set_or_shutting_down_fails_its_pending_operations),
      cmocka_unit_test(a_repeated_step_costs_one_short_message_and_new_names_do_not_pile_up),
      cmocka_unit_test(dlpack_tensors_are_accepted_if_dense),
      cmocka_unit_test(an_idle_job_sleeps),
  };
  if (argc > 1) device_name = argv[1];
  /* The last test runs only on the CPU, because NCCL and its double have threads that poll. */
  return run_job_on(device_name, tests, COUNT(tests) - (strcmp(device_name, "cpu") != 0));
}
