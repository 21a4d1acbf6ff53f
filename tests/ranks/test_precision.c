/* 16-bit tensors and the loss scale. The arguments are the device, and which tests to run. */
#include "tests/support/model.h"
#include "tests/support/noise.h"
#include "tests/support/tensors.h"

static const halay_loss_scale dynamic = {HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC,
                                         .scale = 8};

/* Ranks accumulate different numbers of micro-batches, lack gradients, and mark some ready. */
static uint64_t train_irregularly(halay_context *ctx, model_config config, uint64_t seed) {
  model net = model_create(ctx, config);
  uint64_t own = seed << 8 | (uint64_t)rank;
  if (one_in(&seed, 2)) OK(halay_optimizer_set_loss_scale(net.optimizer, &dynamic));
  for (int step = 0; step < 2; step++) {
    /* The float32 reference cannot imitate the compression of an accumulated sum. */
    size_t extra = !config.compression && one_in(&seed, 2) ? noise_below(&own, 4) : 0;
    for (size_t i = 0; i <= extra; i++) {
      if (i > 0) OK(halay_accumulate(net.optimizer));
      for (int k = 0; k < MODEL_TENSORS; k++)
        OK(halay_param_set_has_grad(net.params[k], !one_in(&own, 6)));
      model_write_grads(&net, 4 * step + (int)i, rank);
    }
    bool marks = one_in(&seed, 2);
    for (int k = MODEL_TENSORS; marks && k-- > 0;) OK(halay_param_ready(net.params[k]));
    OK(halay_barrier(ctx, "reductions could start"));
    OK(halay_step(net.optimizer, NULL));
  }
  uint64_t digest = model_digest(&net);
  model_destroy(&net);
  return digest;
}

TEST(master_weights_get_the_bits_of_float32_training_on_the_same_gradients) {
  static const char *const names[] = {"adamw", "lamb", "sgd"};
  halay_context *by_messages = NULL;
  halay_context *on_cpu = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = job_has_gpu() ? "cuda" : "cpu",
                                 .transport = "messages"},
                &by_messages));
  OK(halay_init(NULL, &on_cpu));
  for (uint64_t trial = 0; trial < (job_has_gpu() ? 8 : 36); trial++) {
    uint64_t seed = trial << 8 | (uint64_t)ranks;
    model_config config = {.optimizer = names[trial % COUNT(names)], .types = MIXED_AS_FLOAT32};
    config.max_grad_norm = one_in(&seed, 3);
    config.compression =
        ranks > 1 && one_in(&seed, 4) ? (halay_compression)(1 + trial % 2) : HALAY_COMPRESS_NONE;
    /* Between hosts, the messages transport sums in another order, and compression rounds twice. */
    bool is_one_host = halay_host_count(context) == 1;
    bool uses_messages = one_in(&seed, 3) && is_one_host;
    if (!is_one_host) config.compression = HALAY_COMPRESS_NONE;
    /* With more than two ranks, NCCL sums in another order than the CPU. */
    config.reproducible = !config.compression && (one_in(&seed, 3) || (job_has_gpu() && ranks > 2));
    uint64_t expected = train_irregularly(on_cpu, config, trial);
    config.types = MIXED_TYPES;
    config.strategy = one_in(&seed, 3) ? "replicated" : "auto";
    config.memory = (memory_kind)noise_below(&seed, 3);
    config.bucket_bytes = one_in(&seed, 2) ? 0 : 400000;
    assert_int_equal(train_irregularly(uses_messages ? by_messages : context, config, trial),
                     expected);
  }
  OK(halay_shutdown(on_cpu));
  OK(halay_shutdown(by_messages));
}

static halay_optimizer *plain_sgd(halay_dtype dtype) {
  halay_optimizer *optimizer = one_typed_tensor("sgd", dtype, 1, NULL);
  OK(halay_optimizer_set(optimizer, "lr", 1));
  return optimizer;
}

static void put_grad(halay_optimizer *optimizer, halay_dtype dtype, float value) {
  put_floats(optimizer, grads_of(optimizer, "w"), dtype, &value, 1);
}

static float master_of(halay_optimizer *optimizer) {
  float value = 0;
  OK(halay_param_read_state(halay_optimizer_find(optimizer, "w"), "master", &value, 1));
  return value;
}

TEST(ranks_and_micro_batches_are_summed_in_float32) {
  halay_optimizer *optimizer = plain_sgd(HALAY_BF16);
  put_grad(optimizer, HALAY_BF16, rank == 0 ? 256 : 1);
  OK(halay_set_sample_weight(optimizer, rank == 0));
  OK(halay_step(optimizer, NULL));
  NEAR(master_of(optimizer), -(255 + ranks), 0);
  /* The epoch ends after two of four planned micro-batches, so the step follows an accumulate. */
  for (int i = 0; i < 2; i++) {
    put_grad(optimizer, HALAY_BF16, i == 0 ? -256 : -1);
    OK(halay_accumulate(optimizer));
  }
  OK(halay_set_sample_weight(optimizer, rank == 0));
  OK(halay_step(optimizer, NULL));
  NEAR(master_of(optimizer), 257 * ranks - (255 + ranks), 0);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_sample_weight_averages_over_tokens) {
  halay_optimizer *optimizer = plain_sgd(HALAY_F16);
  static const float sums[] = {3, 5, 0};
  static const double tokens[] = {3, 1, 0};
  put_grad(optimizer, HALAY_F16, sums[rank < 2 ? rank : 2]);
  OK(halay_set_sample_weight(optimizer, tokens[rank < 2 ? rank : 2]));
  OK(halay_step(optimizer, NULL));
  NEAR(master_of(optimizer), ranks > 1 ? -2 : -1, 0);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(master_weights_keep_small_updates_and_follow_what_is_written) {
  halay_optimizer *optimizer = plain_sgd(HALAY_BF16);
  halay_param *param = halay_optimizer_find(optimizer, "w");
  float weight = rank == 0 ? 256 : 7;
  put_floats(optimizer, halay_param_data(param), HALAY_BF16, &weight, 1);
  OK(halay_optimizer_broadcast(optimizer, 0));
  for (int step = 0; step < 4; step++) {
    put_grad(optimizer, HALAY_BF16, -0.5F);
    OK(halay_param_mark_written(param));
    OK(halay_step(optimizer, NULL));
  }
  get_floats(optimizer, &weight, halay_param_data(param), HALAY_BF16, 1);
  NEAR(weight, 258, 0);
  put_floats(optimizer, halay_param_data(param), HALAY_BF16, (float[]){3}, 1);
  OK(halay_param_mark_written(param));
  NEAR(master_of(optimizer), 3, 0);
  OK(halay_optimizer_destroy(optimizer));
}

static double one_more_each_step(void *user, int64_t step) {
  (void)user;
  return (double)step + 1;
}

TEST(one_ranks_overflow_skips_the_step_on_all) {
  halay_optimizer *optimizer = plain_sgd(HALAY_F16);
  halay_schedule *schedule = NULL;
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_schedule_function(one_more_each_step, NULL, &schedule));
  OK(halay_optimizer_set_schedule(optimizer, schedule));
  halay_schedule_destroy(schedule);
  OK(halay_optimizer_set_loss_scale(optimizer, &dynamic));
  put_grad(optimizer, HALAY_F16, 8);
  OK(halay_step(optimizer, NULL));
  put_grad(optimizer, HALAY_F16, rank == ranks - 1 ? INFINITY : 8);
  OK(halay_step(optimizer, &report));
  assert_true(report.skipped && !report.applied);
  assert_int_equal(report.step, 1);
  NEAR(master_of(optimizer), -1, 0);
  /* This step overflows too, and the next step is taken without reading its report. */
  put_grad(optimizer, HALAY_F16, rank == 0 ? NAN : 4);
  OK(halay_step(optimizer, NULL));
  put_grad(optimizer, HALAY_F16, 2);
  OK(halay_step(optimizer, &report));
  assert_true(!report.skipped && report.applied);
  NEAR(report.lr, 2, 0);
  NEAR(report.loss_scale, 2, 0);
  NEAR(report.grad_norm, 1, 1e-6);
  NEAR(master_of(optimizer), -3, 1e-6);
  assert_int_equal(halay_param_update_count(halay_optimizer_find(optimizer, "w")), 2);
  assert_int_equal(halay_optimizer_steps_taken(optimizer), 4);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_skipped_step_keeps_its_momentum_correction) {
  halay_optimizer *optimizer = one_tensor("keras/sgd", 1);
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_optimizer_set(optimizer, "momentum", 0.5));
  OK(halay_optimizer_set_loss_scale(optimizer, &dynamic));
  OK(halay_group_set_lr_corrected(halay_optimizer_group(optimizer, 0), 0.005));
  for (int step = 0; step < 3; step++) {
    put_grad(optimizer, HALAY_F32, step == 0 ? NAN : 1);
    OK(halay_step(optimizer, &report));
    NEAR(report.momentum, step < 2 ? 0.25 : 0.5, 1e-12);
  }
  OK(halay_optimizer_destroy(optimizer));
}

TEST(endless_overflow_names_the_tensor_and_the_rank) {
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  halay_param *second = NULL;
  OK(halay_optimizer_add(optimizer, "second", HALAY_F32, NULL, 0, &second));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_optimizer_set_loss_scale(optimizer, &dynamic));
  halay_status status = HALAY_OK;
  int steps = 0;
  for (; steps < 100 && status == HALAY_OK; steps++) {
    put_floats(optimizer, halay_param_grad(second), HALAY_F32,
               (float[]){rank == ranks - 1 ? NAN : 1}, 1);
    OK(halay_param_ready(second));
    status = halay_step(optimizer, NULL);
  }
  assert_int_equal(steps, 3 + 10 + 1);
  char expected[] = "rank #'s gradient of 'second' is not finite, after 10 skipped steps";
  expected[5] = (char)('0' + ranks - 1);
  FAILS(status, HALAY_ERROR_NOT_FINITE, expected);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(an_overflow_of_the_sum_alone_is_named_too) {
  if (ranks == 1) skip();
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  OK(halay_optimizer_set_loss_scale(optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS,
                                                                   .mode = HALAY_SCALE_DYNAMIC,
                                                                   .scale = 1, .max_skips = 1}));
  put_grad(optimizer, HALAY_F32, 3e38F);
  OK(halay_step(optimizer, NULL));
  put_grad(optimizer, HALAY_F32, 3e38F);
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_NOT_FINITE,
        "the sum of the ranks' gradients of 'w' is not");
  put_grad(optimizer, HALAY_F32, 1);
  OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(the_greatest_scale_loses_no_gradient) {
  halay_optimizer *optimizer = plain_sgd(HALAY_BF16);
  OK(halay_optimizer_set_loss_scale(optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS,
                                                                   .mode = HALAY_SCALE_STATIC,
                                                                   .scale = 0x1p127}));
  put_grad(optimizer, HALAY_BF16, 0x1p120F);
  OK(halay_set_sample_weight(optimizer, 3e6));
  OK(halay_step(optimizer, NULL));
  NEAR(master_of(optimizer) * 128 * 3e6, -1, 1e-6);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(bad_scales_and_arrays_are_named) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  float values[4] = {0};
  halay_array two = {values, 2, HALAY_F32};
  FAILS(halay_optimizer_set_loss_scale(optimizer,
                                       &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .scale = 8}),
        HALAY_ERROR_ARGUMENT, "so its mode must be");
  FAILS(halay_optimizer_set_loss_scale(
            optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_STATIC}),
        HALAY_ERROR_ARGUMENT, "scale is 0");
  FAILS(halay_scale(NULL, two, (halay_array){values + 1, 2, HALAY_F32}, 2, NULL),
        HALAY_ERROR_ARGUMENT, "overlap");
  FAILS(halay_unscale(NULL, two, (halay_array){values + 3, 1, HALAY_F32}, 2, NULL),
        HALAY_ERROR_ARGUMENT, "2 elements, but 'from' has 1");
  FAILS(halay_scale(NULL, two, two, NAN, NULL), HALAY_ERROR_ARGUMENT, "the scale is nan");
  if (rank == 0) OK(halay_optimizer_set_loss_scale(optimizer, &dynamic));
  if (ranks > 1)
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH,
          "rank 0 has the loss scale 8 (dynamic), but rank 1 has the loss scale 1 (none)");
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(master_weights_get_the_bits_of_float32_training_on_the_same_gradients),
      cmocka_unit_test(ranks_and_micro_batches_are_summed_in_float32),
      cmocka_unit_test(a_sample_weight_averages_over_tokens),
      cmocka_unit_test(master_weights_keep_small_updates_and_follow_what_is_written),
      cmocka_unit_test(one_ranks_overflow_skips_the_step_on_all),
      cmocka_unit_test(a_skipped_step_keeps_its_momentum_correction),
      cmocka_unit_test(endless_overflow_names_the_tensor_and_the_rank),
      cmocka_unit_test(an_overflow_of_the_sum_alone_is_named_too),
      cmocka_unit_test(the_greatest_scale_loses_no_gradient),
      cmocka_unit_test(bad_scales_and_arrays_are_named),
  };
  if (argc > 2) cmocka_set_test_filter(argv[2]);
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
