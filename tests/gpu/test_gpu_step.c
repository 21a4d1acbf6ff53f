/* Compares the step on GPUs with the step on CPUs, on hardware or under emulation. */
#include "tests/gpu/random_run.h"
#include "tests/support/model.h"

static halay_context *cpu;
static uint64_t seed_count = 12;
static bool requires_nccl;

static halay_context *gpus_over(const char *transport) {
  halay_context *made = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda", .transport = transport},
                &made));
  return made;
}

static void expect_the_cpus_bits(halay_context *ctx, uint64_t first, bool has_inexact_sums,
                                 bool reproducible) {
  for (uint64_t seed = first; seed < first + seed_count; seed++)
    if (random_run_digest(ctx, seed, has_inexact_sums, reproducible) !=
        random_run_digest(cpu, seed, has_inexact_sums, reproducible))
      fail_msg("random run %d differs from the CPU's on rank %d", (int)seed, rank);
}

TEST(by_default_only_the_order_of_ranks_may_differ_from_the_cpu) {
  expect_the_cpus_bits(context, 1000, ranks <= 2, false);
}
TEST(reproducible_runs_have_the_cpus_bits) { expect_the_cpus_bits(context, 2000, true, true); }

TEST(runs_over_mpi_have_the_cpus_bits) {
  halay_context *messages = gpus_over("messages");
  assert_string_equal(halay_transport_name(messages), "messages");
  /* By default, CPUs on several hosts sum within each host first. */
  expect_the_cpus_bits(messages, 3000, true, halay_host_count(context) > 1);
  OK(halay_shutdown(messages));
}

TEST(naming_nccl_gives_it_even_to_a_lone_rank) {
  halay_context *named = NULL;
  halay_status status = halay_init(
      &(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda", .transport = "nccl"}, &named);
  if (status == HALAY_ERROR_UNSUPPORTED && !requires_nccl) {
    print_message("  skipped: %s\n", halay_last_error());
    unsetenv("CMOCKA_TEST_ABORT"); /* cmocka would otherwise abort on the skip */
    skip();
  }
  OK(status);
  assert_string_equal(halay_transport_name(named), "nccl");
  expect_the_cpus_bits(named, 4000, false, false);
  OK(halay_shutdown(named));
}

static uint64_t train(halay_context *ctx, model_config config) {
  model net = model_create(ctx, config);
  OK(halay_optimizer_broadcast(net.optimizer, ranks - 1));
  model_train(&net, 0, 2);
  uint64_t digest = model_digest(&net);
  model_destroy(&net);
  return digest;
}

TEST(a_long_tensor_has_the_cpus_bits) {
  model_config config = {
      .optimizer = "lamb", .max_grad_norm = 1, .memory = SOME_ADOPTED, .reproducible = true};
  assert_int_equal(train(context, config), train(cpu, config));
}

/* Each shard is longer than the pinned staging buffers take at once. */
TEST(a_large_bucket_goes_over_mpi_in_pieces) {
  enum { LENGTH = 2200000 };
  halay_context *usual = context;
  context = gpus_over("messages");
  halay_optimizer *optimizer = one_tensor("sgd", LENGTH);
  OK(halay_optimizer_set(optimizer, "lr", 1));
  OK(halay_set_sample_weight(optimizer, rank == 0));
  float *values = zeros(LENGTH, sizeof *values);
  for (int i = 0; i < LENGTH; i++) values[i] = (float)(i % 1001 + rank);
  OK(halay_upload(optimizer, weights_of(optimizer, "w"), values, LENGTH * sizeof *values));
  OK(halay_upload(optimizer, grads_of(optimizer, "w"), values, LENGTH * sizeof *values));
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_step(optimizer, NULL));
  OK(halay_download(optimizer, values, weights_of(optimizer, "w"), LENGTH * sizeof *values));
  for (int i = 0; i < LENGTH; i++) NEAR(values[i], (1 - ranks) * (i % 1001 + ranks / 2.0), 0);
  free(values);
  OK(halay_shutdown(context));
  context = usual;
}

TEST(variables_are_broadcast_and_unequal_weights_are_named) {
  halay_optimizer *optimizer = one_tensor("adamw", 300000);
  int64_t count = 100 + rank;
  OK(halay_optimizer_add_variable(optimizer, "count", HALAY_I64, NULL, 0, NULL, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_upload(optimizer, weights_of(optimizer, "count"), &count, sizeof count));
  OK(halay_upload(optimizer, weights_of(optimizer, "w") + 299999, (float[]){(float)rank},
                  sizeof(float)));
  if (ranks > 1) FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "weights of 'w'*rank 1");
  OK(halay_optimizer_broadcast(optimizer, ranks - 1));
  OK(halay_step(optimizer, NULL));
  OK(halay_download(optimizer, &count, weights_of(optimizer, "count"), sizeof count));
  assert_int_equal(count, 99 + ranks);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(host_memory_and_too_large_a_model_are_refused) {
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  float host[2] = {0};
  FAILS(halay_optimizer_adopt(optimizer, "x", HALAY_F32, NULL, 0, host, host + 1, NULL),
        HALAY_ERROR_ARGUMENT, "the data of tensor 'x' is not in the memory of GPU");
  FAILS(halay_upload(optimizer, host, host + 1, 4), HALAY_ERROR_ARGUMENT,
        "halay_upload: the 4 bytes at * are not in the memory of GPU");
  FAILS(halay_download(optimizer, grads_of(optimizer, "w"), weights_of(optimizer, "w"), 4),
        HALAY_ERROR_ARGUMENT, "'host' points into");
  OK(halay_optimizer_add(optimizer, "huge", HALAY_F32, (int64_t[]){1LL << 35}, 1, NULL));
  FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_RESOURCE, "out of memory on GPU * MiB free");
  OK(halay_optimizer_roll_back(optimizer));
  OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

static int open_cpu(void **state) {
  (void)state;
  OK(halay_init(NULL, &cpu));
  return 0;
}

static int close_cpu(void **state) {
  (void)state;
  setenv("CMOCKA_TEST_ABORT", "1", 1);
  OK(halay_shutdown(cpu));
  return 0;
}

#define BESIDE_CPU(test) cmocka_unit_test_setup_teardown(test, open_cpu, close_cpu)

/* The arguments are the number of seeds for each kind of random run, a pattern that selects tests,
 * and any further word to make a missing NCCL a failure. */
int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      BESIDE_CPU(by_default_only_the_order_of_ranks_may_differ_from_the_cpu),
      BESIDE_CPU(reproducible_runs_have_the_cpus_bits),
      BESIDE_CPU(runs_over_mpi_have_the_cpus_bits),
      BESIDE_CPU(naming_nccl_gives_it_even_to_a_lone_rank),
      BESIDE_CPU(a_long_tensor_has_the_cpus_bits),
      cmocka_unit_test(a_large_bucket_goes_over_mpi_in_pieces),
      cmocka_unit_test(variables_are_broadcast_and_unequal_weights_are_named),
      cmocka_unit_test(host_memory_and_too_large_a_model_are_refused),
  };
  if (argc > 1) seed_count = strtoul(argv[1], NULL, 10);
  if (argc > 2) cmocka_set_test_filter(argv[2]);
  requires_nccl = argc > 3;
  return run_job_on("cuda", tests, COUNT(tests));
}
