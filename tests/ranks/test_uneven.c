/* Ranks that run out of work, leave, ask to stop or drift. The argument is the device. Needs two
 * ranks. */
#include "core/util.h"
#include "runtime/memory.h"
#include "tests/support/model.h"
#include "tests/support/tensors.h"

static const char *device_name = "cpu";

static bool is_last(void) { return rank == ranks - 1; }

static float read_weight(halay_optimizer *optimizer, const float *address) {
  float value = 0;
  OK(halay_download(optimizer, &value, address, sizeof value));
  return value;
}

/* The last rank has only 3 of the 5 batches. It then either joins, or steps with no gradients. */
static uint64_t train_unevenly(model_config config, bool joins, bool has_weights) {
  model net = model_create(context, config);
  int last_to_join = -1;
  for (int step = 0; step < (is_last() && joins ? 3 : 5); step++) {
    bool has_batch = !is_last() || step < 3;
    for (int i = 0; i < MODEL_TENSORS; i++) OK(halay_param_set_has_grad(net.params[i], has_batch));
    OK(halay_optimizer_set(net.optimizer, "lr", 0.01 * (step + 1)));
    if (has_weights) OK(halay_set_sample_weight(net.optimizer, has_batch ? 7 : 0));
    model_train(&net, step, step + 1);
  }
  if (joins) OK(halay_join(context, &last_to_join));
  if (joins) assert_in_range(last_to_join, 0, ranks - 2);
  uint64_t digest = model_digest(&net);
  model_destroy(&net);
  return digest;
}

TEST(a_rank_that_has_joined_gives_zeros_and_still_owns_its_shard) {
  for (int variant = 0; variant < 2; variant++) {
    model_config config = {.optimizer = variant ? "adamw" : "lamb",
                           .strategy = variant ? "replicated" : "auto",
                           .memory = SOME_ADOPTED,
                           .reproducible = true};
    uint64_t digest = train_unevenly(config, true, variant);
    assert_same_on_all_ranks(digest);
    assert_int_equal(digest, train_unevenly(config, false, variant));
  }
}

/* The batch has one sample more than there are ranks, and a sample's gradient is its number. */
TEST(a_step_gives_the_mean_over_the_samplers_batch_or_fails) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_param *param = halay_optimizer_find(optimizer, "w");
  halay_sampler *sampler = NULL;
  halay_batch batch = {HALAY_BATCH_DEFAULTS};
  OK(halay_optimizer_set(optimizer, "lr", 1));
  OK(halay_sampler_create(context, ranks + 1, ranks + 1, NULL, &sampler));
  OK(halay_sampler_next(sampler, &batch));
  float sum = 0;
  for (int64_t i = 0; i < batch.count; i++) sum += (float)batch.samples[i];
  put_floats(optimizer, halay_param_grad(param), HALAY_F32, &sum, 1);
  OK(halay_param_ready(param));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, "unequal shares*halay_set_sample_weight");
  OK(halay_set_sample_weight(optimizer, (double)batch.count));
  OK(halay_step(optimizer, NULL));
  OK(halay_sampler_next(sampler, &batch));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, "the empty one that ends an epoch");
  NEAR(read_weight(optimizer, halay_param_data(param)), -ranks / 2.0, 1e-6);

  /* A rank may join at the epoch's end while the others go on. */
  if (!is_last()) {
    OK(halay_sampler_next(sampler, &batch));
    OK(halay_set_sample_weight(optimizer, (double)batch.count));
    OK(halay_step(optimizer, NULL));
  }
  OK(halay_join(context, NULL));
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_rank_that_has_joined_takes_part_in_sums_and_barriers_only) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  bool on_gpu = job_has_gpu();
  double value = 6 * ranks;
  void *memory = tensor_allocate(on_gpu, 1);
  halay_op op = {HALAY_OP_DEFAULTS, .name = "mean", .output = memory, .reduction = HALAY_AVERAGE,
                 .on_gpu = on_gpu};
  for (int round = 0; round < 2; round++) {
    int last = -1;
    if (rank == 1) {
      tensor_write(on_gpu, memory, HALAY_F32, (double[]){6 * ranks}, 1);
      OK(halay_run(context, &op, 1));
      tensor_read(on_gpu, memory, HALAY_F32, &value, 1);
      NEAR(value, 6, 0);
      OK(halay_barrier(context, "barrier"));
      FAILS(halay_allreduce(context, "most", &value, 1, HALAY_F64, HALAY_MAX), HALAY_ERROR_MISMATCH,
            "allreduce 'most' needs rank *, which has joined");
      FAILS(halay_optimizer_broadcast(optimizer, 0), HALAY_ERROR_MISMATCH,
            "rank 1 is in halay_optimizer_broadcast while rank 0 is in halay_join");
    }
    OK(halay_join(context, &last));
    assert_int_equal(last, 1);
  }
  tensor_free(on_gpu, memory);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_rank_that_shuts_down_is_named_by_every_call_that_needs_it) {
  halay_context *usual = context;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device_name}, &context));
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  if (!is_last()) {
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH,
          "is in halay_step while rank * is in halay_shutdown");
    FAILS(halay_barrier(context, "barrier"), HALAY_ERROR_MISMATCH,
          "needs rank * it is in halay_shutdown");
    FAILS(halay_join(context, NULL), HALAY_ERROR_MISMATCH,
          "halay_join needs rank * in halay_shutdown");
  }
  OK(halay_shutdown(context));
  context = usual;
}

static void submit_while_joined(void *user, halay_handle *handle, halay_status status) {
  (void)handle;
  OK(status);
  halay_op late = {HALAY_OP_DEFAULTS, .name = "late", .output = user};
  FAILS(halay_submit(context, &late, 1, NULL), HALAY_ERROR_ORDER,
        "'late' comes while this rank is in halay_join");
  *(float *)user = -1;
}

TEST(a_rank_that_has_joined_cannot_submit) {
  float value = 1;
  halay_op op = {HALAY_OP_DEFAULTS, .name = "early", .output = &value};
  if (is_last()) {
    op.on_done = submit_while_joined;
    op.user = &value;
    OK(halay_submit(context, &op, 1, NULL));
  } else {
    nap(0.5);
    OK(halay_run(context, &op, 1));
    nap(0.2);
  }
  OK(halay_join(context, NULL));
  NEAR(value, is_last() ? -1 : ranks, 0);
}

TEST(a_rank_in_shutdown_does_not_time_out_while_a_process_set_works) {
  halay_context *own = NULL;
  halay_process_set *set = NULL;
  int members[] = {0, 1, 2};
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .timeout_seconds = 2}, &own));
  OK(halay_process_set_add(own, members, (size_t)ranks - 1, &set));
  for (int i = 0; i < 30 && !is_last(); i++) {
    nap(0.1);
    OK(halay_run(
        own,
        &(halay_op){HALAY_OP_DEFAULTS, .kind = HALAY_BARRIER, .name = "work", .process_set = set},
        1));
  }
  OK(halay_shutdown(own));
}

TEST(a_speculative_operation_has_no_deadline_until_its_wait) {
  halay_context *own = NULL;
  halay_handle *handle = NULL;
  float value = 1;
  halay_op op = {HALAY_OP_DEFAULTS, .name = "guess", .output = &value, .is_speculative = true};
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .timeout_seconds = 2}, &own));
  if (rank == 0) OK(halay_submit(own, &op, 1, &handle));
  for (int i = 0; i < 25; i++) {
    nap(0.1);
    OK(halay_barrier(own, "other work"));
  }
  if (rank != 0) OK(halay_submit(own, &op, 1, &handle));
  OK(halay_wait(handle));
  halay_handle_free(handle);
  NEAR(value, ranks, 0);
  OK(halay_shutdown(own));
}

TEST(all_ranks_stop_after_the_same_step) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  int steps = 0;
  for (; steps < 10 && !halay_should_stop(optimizer); steps++) {
    if (is_last() && steps == 3) OK(halay_request_stop(optimizer));
    OK(halay_step(optimizer, NULL));
  }
  assert_int_equal(steps, 4);
  OK(halay_optimizer_destroy(optimizer));
}

/* Returns the step that fails after one bit has changed on the last rank, or 0. */
static int steps_until_noticed(const char *strategy, bool is_frozen, bool *is_repaired) {
  enum { LENGTH = 40000, MOST_STEPS = 257 };
  halay_optimizer *optimizer = NULL;
  halay_param *flipped = NULL;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = strategy,
                                     .bucket_bytes = job_has_gpu() ? 0 : 8192};
  OK(halay_optimizer_create(context, "sgd", &options, &optimizer));
  OK(halay_optimizer_add(optimizer, "flipped", HALAY_F32, (int64_t[]){LENGTH}, 1, &flipped));
  OK(halay_optimizer_add(optimizer, "other", HALAY_F32, (int64_t[]){9}, 1, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_param_set_has_grad(flipped, !is_frozen));
  OK(halay_step(optimizer, NULL));
  float *weight = halay_param_data(flipped);
  if (is_last()) OK(memory_write(optimizer, weight, (float[]){0x1p-149F}, sizeof *weight));
  int step = 1;
  while (step <= MOST_STEPS && halay_step(optimizer, NULL) == HALAY_OK) step++;
  *is_repaired = read_weight(optimizer, weight) == 0;
  if (step <= MOST_STEPS)
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH,
          "rank 0 has weights of 'flipped'*but rank");
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
  return step <= MOST_STEPS ? step : 0;
}

TEST(a_flipped_bit_is_repaired_or_named_within_257_steps) {
  bool is_repaired = false;
  assert_int_not_equal(steps_until_noticed("replicated", false, &is_repaired), 0);
  for (int is_frozen = 0; is_frozen < 2; is_frozen++) {
    int step = steps_until_noticed("sharded", is_frozen, &is_repaired);
    /* On a GPU a frozen tensor is allgathered with the rest of its bucket, which repairs the
     * bit. */
    assert_int_equal(step > 0, is_frozen && !job_has_gpu());
    assert_true(step > 0 || is_repaired);
  }
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_rank_that_has_joined_gives_zeros_and_still_owns_its_shard),
      cmocka_unit_test(a_step_gives_the_mean_over_the_samplers_batch_or_fails),
      cmocka_unit_test(a_rank_that_has_joined_takes_part_in_sums_and_barriers_only),
      cmocka_unit_test(a_rank_that_shuts_down_is_named_by_every_call_that_needs_it),
      cmocka_unit_test(a_rank_that_has_joined_cannot_submit),
      cmocka_unit_test(a_rank_in_shutdown_does_not_time_out_while_a_process_set_works),
      cmocka_unit_test(a_speculative_operation_has_no_deadline_until_its_wait),
      cmocka_unit_test(all_ranks_stop_after_the_same_step),
      cmocka_unit_test(a_flipped_bit_is_repaired_or_named_within_257_steps),
  };
  if (argc > 1) device_name = argv[1];
  return run_job_on(device_name, tests, COUNT(tests));
}
