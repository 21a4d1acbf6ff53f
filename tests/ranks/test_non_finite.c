/* Steps that meet NaN or infinity with no dynamic loss scale. The arguments are the device, and
 * which tests to run. */
#include "tests/support/device_memory.h"
#include "tests/support/noise.h"
#include "tests/support/tensors.h"

#include "core/containers/hash.h"

/* Each tensor has several blocks and a ragged end, so that any rank may own the bad element. */
enum { TENSORS = 3, LENGTH = 2 * 2048 + 5, MAX_DELAY = 20 };
static const char *const names[TENSORS] = {"a", "b", "c"};

typedef struct net_config {
  const char *algorithm;
  halay_dtype dtype;
  double max_grad_norm;
  bool is_adopted;
  halay_optimizer_options options;
  halay_context *ctx; /* NULL for the job's context */
} net_config;

typedef struct net {
  halay_optimizer *optimizer;
  net_config config;
  float *adopted;
} net;

static float values[LENGTH];

static halay_param *tensor(const net *self, int index) {
  return halay_optimizer_find(self->optimizer, names[index]);
}

static void write_first_weights(const net *self) {
  for (int i = 0; i < TENSORS; i++) {
    noise_fill(values, LENGTH, (uint64_t)i);
    put_floats(self->optimizer, halay_param_data(tensor(self, i)), self->config.dtype, values,
               LENGTH);
    OK(halay_param_mark_written(tensor(self, i)));
  }
}

static net create(net_config config) {
  if (!config.ctx) config.ctx = context;
  config.options.size = sizeof config.options;
  net self = {.config = config};
  OK(halay_optimizer_create(config.ctx, config.algorithm, &config.options, &self.optimizer));
  OK(halay_optimizer_set(self.optimizer, "lr", 0.01));
  OK(halay_optimizer_set(self.optimizer, "max_grad_norm", config.max_grad_norm));
  if (strstr(config.algorithm, "sgd")) OK(halay_optimizer_set(self.optimizer, "momentum", 0.9));
  if (config.is_adopted) self.adopted = device_floats(config.ctx, 2 * TENSORS * LENGTH);
  const int64_t shape[] = {LENGTH};
  for (size_t i = 0; i < TENSORS; i++)
    OK(config.is_adopted
           ? halay_optimizer_adopt(self.optimizer, names[i], config.dtype, shape, 1,
                                   self.adopted + 2 * i * LENGTH,
                                   self.adopted + (2 * i + 1) * LENGTH, NULL)
           : halay_optimizer_add(self.optimizer, names[i], config.dtype, shape, 1, NULL));
  OK(halay_optimizer_commit(self.optimizer));
  write_first_weights(&self);
  return self;
}

static void destroy(const net *self) {
  OK(halay_optimizer_destroy(self->optimizer));
  device_free(self->config.ctx, self->adopted);
}

static void write_gradients(const net *self, int batch) {
  for (int i = 0; i < TENSORS; i++) {
    noise_fill(values, LENGTH, (uint64_t)(batch << 16 | rank << 8 | i));
    put_floats(self->optimizer, halay_param_grad(tensor(self, i)), self->config.dtype, values,
               LENGTH);
  }
}

static void set_element(const net *self, void *array, size_t element, float value) {
  char *address = (char *)array + element * (self->config.dtype == HALAY_F32 ? 4 : 2);
  put_floats(self->optimizer, address, self->config.dtype, &value, 1);
}

/* Puts `value` in one element of the gradient of "b", on the last rank only. */
static void write_bad_gradients(const net *self, size_t element, float value) {
  write_gradients(self, 0);
  if (rank == ranks - 1) set_element(self, halay_param_grad(tensor(self, 1)), element, value);
}

static void train(const net *self, int first, int last) {
  for (int batch = first; batch <= last; batch++) {
    write_gradients(self, batch);
    OK(halay_step(self->optimizer, NULL));
  }
}

/* Takes a step. A GPU reports the error some steps later, so there it steps until the error
 * comes. */
static halay_status step_until_error(const net *self) {
  halay_status status = halay_step(self->optimizer, NULL);
  int delay = 0;
  for (; job_has_gpu() && status == HALAY_OK && delay < MAX_DELAY; delay++)
    status = halay_step(self->optimizer, NULL);
  assert_same_on_all_ranks((uint64_t)delay);
  return status;
}

static uint64_t digest_of(const net *self) {
  uint64_t digest = 0;
  for (int i = 0; i < TENSORS; i++) {
    halay_param *param = tensor(self, i);
    get_floats(self->optimizer, values, halay_param_data(param), self->config.dtype, LENGTH);
    digest = hash_bytes(values, sizeof values, digest + (uint64_t)halay_param_update_count(param));
    OK(halay_param_read_state(param, "m", values, LENGTH));
    digest = hash_bytes(values, sizeof values, digest);
  }
  return digest;
}

static uint64_t digest_after(net_config config, int steps) {
  net baseline = create(config);
  train(&baseline, 1, steps);
  uint64_t digest = digest_of(&baseline);
  destroy(&baseline);
  return digest;
}

static halay_checkpoints *open_folder(const net *self, char folder[64]) {
  halay_checkpoints *checkpoints = NULL;
  scratch_make(folder);
  OK(halay_checkpoints_open(
      self->optimizer, folder,
      &(halay_checkpoints_options){HALAY_CHECKPOINTS_DEFAULTS, .every_steps = 10}, &checkpoints));
  return checkpoints;
}

#define FAILS_WITH(call, text) FAILS(call, HALAY_ERROR_NOT_FINITE, text)
#define RUINED(step) "in step " #step " the gradient of 'b' was not finite*ruined the weights"
#define DROPPED(step) "in step " #step " the gradient of 'b' was not finite*changed nothing"

TEST(a_nan_in_step_45_stops_the_saves_and_loading_step_40_recovers) {
  net_config config = {.algorithm = "adamw"};
  net run = create(config);
  char folder[64];
  halay_checkpoints *checkpoints = open_folder(&run, folder);
  halay_status status = HALAY_OK;
  int step = 0;
  while (status == HALAY_OK && ++step <= 100) {
    if (step == 45)
      write_bad_gradients(&run, 7, NAN);
    else
      write_gradients(&run, step);
    status = halay_step(run.optimizer, NULL);
    if (status == HALAY_OK) status = halay_checkpoints_save_if_due(checkpoints);
  }
  FAILS_WITH(status, RUINED(45));
  assert_in_range(step, 45, job_has_gpu() ? 50 : 45);
  assert_same_on_all_ranks((uint64_t)step);

  /* If the program ignores the error, every later step and save returns it again, even when
   * gradients were marked ready. */
  for (int i = 0; i < 40; i++) {
    OK(halay_param_ready(tensor(&run, 2)));
    FAILS_WITH(halay_step(run.optimizer, NULL), RUINED(45));
  }
  FAILS_WITH(halay_checkpoints_save(checkpoints), RUINED(45));
  FAILS_WITH(halay_param_read_state(tensor(&run, 0), "m", values, LENGTH), RUINED(45));

  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  assert_int_equal(halay_optimizer_steps_taken(run.optimizer), 40);
  train(&run, 41, 46);
  OK(halay_checkpoints_save(checkpoints));
  assert_int_equal(digest_of(&run), digest_after(config, 46));
  destroy(&run);
  scratch_remove(folder);
}

TEST(every_kind_of_step_finds_one_bad_element_anywhere) {
  static const char *const algorithms[] = {"adamw", "lamb", "sgd", "keras/sgd"};
  static const float bad_values[] = {NAN, INFINITY, -INFINITY};
  halay_context *by_messages = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = job_has_gpu() ? "cuda" : "cpu",
                                 .transport = "messages"},
                &by_messages));
  for (uint64_t trial = 0, seed = (uint64_t)ranks; trial < 24; trial++) {
    net_config config = {algorithms[trial % 4], (halay_dtype)(trial % 3),
                         .max_grad_norm = trial >= 12};
    config.is_adopted = noise_below(&seed, 2);
    config.options.strategy = noise_below(&seed, 3) ? "auto" : "replicated";
    config.options.compression = (halay_compression)noise_below(&seed, 3);
    config.options.reproducible = !config.options.compression && noise_below(&seed, 2);
    config.ctx = noise_below(&seed, 3) ? context : by_messages;
    net run = create(config);
    if (noise_below(&seed, 2))
      OK(halay_optimizer_set_loss_scale(
          run.optimizer,
          &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_STATIC, .scale = 4}));
    train(&run, 1, 1);
    uint64_t before = digest_of(&run);
    size_t element = noise_below(&seed, 3) ? noise_below(&seed, LENGTH) : LENGTH - 1;
    write_bad_gradients(&run, element, bad_values[noise_below(&seed, COUNT(bad_values))]);
    if (noise_below(&seed, 3) == 0) OK(halay_accumulate(run.optimizer));
    FAILS_WITH(step_until_error(&run), config.max_grad_norm > 0 ? DROPPED(2) : RUINED(2));
    if (config.max_grad_norm > 0) assert_int_equal(digest_of(&run), before);
    destroy(&run);
  }
  OK(halay_shutdown(by_messages));
}

/* ---- With clipping. */

static net create_with_schedule(const char *algorithm) {
  net self = create((net_config){algorithm, .max_grad_norm = 1});
  halay_schedule *schedule = NULL;
  OK(halay_schedule_cosine(0.01, 30, &schedule));
  OK(halay_optimizer_set_schedule(self.optimizer, schedule));
  halay_schedule_destroy(schedule);
  return self;
}

TEST(a_dropped_batch_leaves_no_trace_whoever_reads_the_report) {
  net baseline = create_with_schedule("adamw");
  train(&baseline, 1, 4);
  /* The number of ranks that read the step's report. */
  const int readers[] = {0, 1, ranks};
  for (size_t i = 0; i < COUNT(readers); i++) {
    net run = create_with_schedule("adamw");
    halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
    train(&run, 1, 2);
    write_bad_gradients(&run, 0, NAN);
    halay_status status = halay_step(run.optimizer, rank < readers[i] ? &report : NULL);
    if (rank < readers[i] || !job_has_gpu()) FAILS_WITH(status, DROPPED(3));
    if (readers[i] < ranks && job_has_gpu()) {
      /* A GPU also drops the steps that were queued behind the bad one, whichever tensors they
       * update. */
      write_gradients(&run, 0);
      OK(halay_param_set_has_grad(tensor(&run, 0), false));
      FAILS_WITH(step_until_error(&run), DROPPED(3) ", nor has any since");
      OK(halay_param_set_has_grad(tensor(&run, 0), true));
    }
    OK(halay_last_step_report(run.optimizer, &report));
    assert_false(report.applied);
    assert_int_equal(report.step, 2);
    train(&run, 3, 4);
    assert_int_equal(digest_of(&run), digest_of(&baseline));
    destroy(&run);
  }
  destroy(&baseline);
}

TEST(dropped_steps_keep_their_momentum_correction) {
  net run = create((net_config){"keras/sgd", .max_grad_norm = 1});
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_group_set_lr_corrected(halay_optimizer_group(run.optimizer, 0), 0.005));
  write_bad_gradients(&run, 0, NAN);
  FAILS_WITH(step_until_error(&run), DROPPED(1));
  write_gradients(&run, 1);
  OK(halay_step(run.optimizer, &report));
  NEAR(report.momentum, 0.45, 1e-12);
  destroy(&run);
}

TEST(a_dropped_step_is_reported_though_clipping_stops) {
  net run = create((net_config){"adamw", .max_grad_norm = 1});
  uint64_t before = digest_of(&run);
  write_bad_gradients(&run, 0, NAN);
  halay_status status = halay_step(run.optimizer, NULL);
  OK(halay_optimizer_set(run.optimizer, "max_grad_norm", 0));
  FAILS_WITH(job_has_gpu() ? halay_step(run.optimizer, NULL) : status, DROPPED(1));
  assert_int_equal(digest_of(&run), before);
  destroy(&run);
}

/* ---- Finite gradients that overflow within the step. */

/* Every rank has `gradient` in one element of "b". */
static void expect_overflow(net_config config, float gradient, const char *text) {
  net run = create(config);
  set_element(&run, halay_param_grad(tensor(&run, 1)), 9, gradient);
  FAILS_WITH(step_until_error(&run), text);
  destroy(&run);
}

TEST(a_square_that_overflows_is_an_error) {
  expect_overflow((net_config){.algorithm = "adamw"}, 1e30F, RUINED(1));
  expect_overflow((net_config){.algorithm = "lamb"}, 1e30F, RUINED(1));
  expect_overflow((net_config){"sgd", .max_grad_norm = 1}, 1e30F, DROPPED(1));
}

TEST(a_sum_or_a_compression_that_overflows_is_an_error) {
  if (ranks == 1) skip();
  expect_overflow((net_config){.algorithm = "sgd"}, 3e38F, RUINED(1));
  expect_overflow((net_config){"sgd", .options.compression = HALAY_COMPRESS_F16}, 1e5F, RUINED(1));
}

TEST(an_update_may_reach_the_greatest_float16_but_not_pass_it) {
  static const char *const algorithms[] = {"adamw", "lamb", "sgd"};
  for (size_t i = 0; i < COUNT(algorithms); i++) {
    net run = create((net_config){algorithms[i], .dtype = HALAY_F16});
    OK(halay_optimizer_set_patterns(run.optimizer, "no_decay", names, TENSORS));
    if (i == 1) OK(halay_optimizer_set_patterns(run.optimizer, "no_adapt", names, TENSORS));
    if (i == 2) OK(halay_optimizer_set(run.optimizer, "momentum", 0));
    OK(halay_optimizer_set(run.optimizer, "lr", 15));
    set_element(&run, halay_param_data(tensor(&run, 1)), 9, -65504);
    /* Each step moves that weight by the rate, and -65520 would round to infinity. */
    for (int step = 1; step <= 2; step++) {
      OK(halay_zero_grad(run.optimizer));
      set_element(&run, halay_param_grad(tensor(&run, 1)), 9, 1);
      if (step == 1) OK(halay_step(run.optimizer, NULL));
    }
    FAILS_WITH(step_until_error(&run), RUINED(2));
    destroy(&run);
  }
}

TEST(a_dynamic_scale_skips_a_step_whose_norm_overflows_the_clipping) {
  net run = create((net_config){"adamw", .max_grad_norm = 1});
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_optimizer_set_loss_scale(
      run.optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC}));
  write_bad_gradients(&run, 0, 1e30F);
  OK(halay_step(run.optimizer, &report));
  assert_true(report.skipped);
  destroy(&run);
}

/* ---- The end of a job, and recovery. */

TEST(a_nan_in_the_last_step_fails_the_job) {
  for (int variant = 0; variant < 4; variant++) {
    bool clips = variant & 1;
    bool shuts_down = variant & 2;
    halay_context *own = NULL;
    OK(halay_init(
        &(halay_options){HALAY_OPTIONS_DEFAULTS, .device = job_has_gpu() ? "cuda" : "cpu"}, &own));
    net run = create((net_config){"adamw", .max_grad_norm = clips, .ctx = own});
    write_bad_gradients(&run, 0, NAN);
    halay_status status = halay_step(run.optimizer, NULL);
    if (job_has_gpu()) {
      OK(status);
      /* A commit replaces the GPU tables in which the NaN was noted, and must not lose it. */
      OK(halay_optimizer_add(run.optimizer, "late", HALAY_F32, NULL, 0, NULL));
      if (!shuts_down) OK(halay_optimizer_commit(run.optimizer));
      status = shuts_down ? halay_shutdown(own) : halay_optimizer_destroy(run.optimizer);
    }
    FAILS_WITH(status, clips ? DROPPED(1) : RUINED(1));
    if (!shuts_down || !job_has_gpu()) OK(halay_shutdown(own));
  }
}

TEST(writing_both_weights_and_state_recovers_from_a_nan) {
  net_config config = {"adamw", .dtype = HALAY_BF16};
  net run = create(config);
  write_bad_gradients(&run, 0, NAN);
  FAILS_WITH(step_until_error(&run), RUINED(1));
  write_first_weights(&run);
  FAILS_WITH(halay_step(run.optimizer, NULL), RUINED(1));
  static const float no_state[LENGTH];
  for (int i = 0; i < TENSORS; i++) {
    OK(halay_param_write_state(tensor(&run, i), "m", no_state, LENGTH));
    OK(halay_param_write_state(tensor(&run, i), "v", no_state, LENGTH));
    OK(halay_param_set_update_count(tensor(&run, i), 0));
  }
  train(&run, 1, 2);
  OK(halay_param_read_state(tensor(&run, 1), "master", values, LENGTH));
  assert_true(isfinite(values[0]));
  destroy(&run);
}

TEST(a_load_recovers_from_a_nan_that_no_call_has_reported_yet) {
  if (!job_has_gpu()) skip();
  net run = create((net_config){.algorithm = "adamw"});
  char folder[64];
  halay_checkpoints *checkpoints = open_folder(&run, folder);
  OK(halay_checkpoints_save(checkpoints));
  write_bad_gradients(&run, 0, NAN);
  OK(halay_step(run.optimizer, NULL));
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  train(&run, 1, 1);
  destroy(&run);
  scratch_remove(folder);
}

TEST(a_joined_rank_gets_the_error_of_non_finite_weights_but_not_of_a_dropped_step) {
  if (ranks == 1) skip();
  for (int clips = 0; clips < 2; clips++) {
    net run = create((net_config){"adamw", .max_grad_norm = clips});
    if (rank > 0) {
      write_bad_gradients(&run, 0, NAN);
      halay_status status = HALAY_OK;
      for (int i = 0; i <= MAX_DELAY && status == HALAY_OK; i++)
        status = halay_step(run.optimizer, NULL);
      FAILS_WITH(status, clips ? DROPPED(1) : RUINED(1));
      if (clips) train(&run, 1, 1);
    }
    if (clips)
      OK(halay_join(context, NULL));
    else
      FAILS_WITH(halay_join(context, NULL), "halay_join: " RUINED(1));
    if (clips) assert_int_equal(halay_param_update_count(tensor(&run, 1)), 1);
    destroy(&run);
  }
}

static halay_step_report step_and_report(const net *self) {
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_step(self->optimizer, &report));
  return report;
}

TEST(one_rank_skips_a_batch_for_all_even_after_its_gradients_are_ready) {
  net_config config = {"lamb", HALAY_BF16, .options.bucket_bytes = 8192};
  net run = create(config);
  train(&run, 1, 1);
  write_bad_gradients(&run, 7, NAN);
  OK(halay_accumulate(run.optimizer));
  for (int i = TENSORS - 1; i >= (rank == ranks - 1); i--) OK(halay_param_ready(tensor(&run, i)));
  OK(rank == ranks - 1 ? halay_skip_batch(run.optimizer)
                       : halay_set_sample_weight(run.optimizer, 3));
  halay_step_report report = step_and_report(&run);
  assert_true(report.skipped && !report.applied && report.step == 1);
  train(&run, 2, 2);
  assert_int_equal(halay_optimizer_steps_taken(run.optimizer), 3);
  assert_int_equal(digest_of(&run), digest_after(config, 2));
  destroy(&run);
}

TEST(a_limit_on_the_norm_skips_spikes_and_nans_without_a_trace) {
  for (int clips = 0; clips < 2; clips++) {
    net_config config = {"adamw", .max_grad_norm = clips};
    net run = create(config);
    OK(halay_optimizer_set(run.optimizer, "skip_grad_norm", 1000));
    train(&run, 1, 1);
    write_bad_gradients(&run, 7, 1e6F);
    halay_step_report report = step_and_report(&run);
    assert_true(report.skipped && report.step == 1);
    NEAR(report.grad_norm * ranks / 1e6, 1, 1e-3);
    write_bad_gradients(&run, 7, NAN);
    OK(halay_step(run.optimizer, NULL));
    OK(halay_optimizer_set(run.optimizer, "skip_grad_norm", 0));
    train(&run, 2, 2);
    assert_int_equal(digest_of(&run), digest_after(config, 2));
    destroy(&run);
  }
}

TEST(a_spike_keeps_the_loss_scale_and_endless_spikes_are_an_error) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_loss_scale scale = {HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC, .scale = 4};
  OK(halay_optimizer_set_loss_scale(optimizer, &scale));
  OK(halay_optimizer_set(optimizer, "skip_grad_norm", 1));
  for (int i = 0; i < 100; i++) {
    put_floats(optimizer, grads_of(optimizer, "w"), HALAY_F32, (float[]){8}, 1);
    OK(halay_step(optimizer, NULL));
  }
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ARGUMENT, "skip_grad_norm is 1, *100 steps*was 2");
  OK(halay_optimizer_get_loss_scale(optimizer, &scale));
  NEAR(scale.scale, 4, 0);
  OK(halay_optimizer_destroy(optimizer));
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_nan_in_step_45_stops_the_saves_and_loading_step_40_recovers),
      cmocka_unit_test(every_kind_of_step_finds_one_bad_element_anywhere),
      cmocka_unit_test(a_dropped_batch_leaves_no_trace_whoever_reads_the_report),
      cmocka_unit_test(dropped_steps_keep_their_momentum_correction),
      cmocka_unit_test(a_dropped_step_is_reported_though_clipping_stops),
      cmocka_unit_test(one_rank_skips_a_batch_for_all_even_after_its_gradients_are_ready),
      cmocka_unit_test(a_limit_on_the_norm_skips_spikes_and_nans_without_a_trace),
      cmocka_unit_test(a_spike_keeps_the_loss_scale_and_endless_spikes_are_an_error),
      cmocka_unit_test(a_square_that_overflows_is_an_error),
      cmocka_unit_test(a_sum_or_a_compression_that_overflows_is_an_error),
      cmocka_unit_test(an_update_may_reach_the_greatest_float16_but_not_pass_it),
      cmocka_unit_test(a_dynamic_scale_skips_a_step_whose_norm_overflows_the_clipping),
      cmocka_unit_test(a_nan_in_the_last_step_fails_the_job),
      cmocka_unit_test(writing_both_weights_and_state_recovers_from_a_nan),
      cmocka_unit_test(a_load_recovers_from_a_nan_that_no_call_has_reported_yet),
      cmocka_unit_test(
          a_joined_rank_gets_the_error_of_non_finite_weights_but_not_of_a_dropped_step),
  };
  if (argc > 2) cmocka_set_test_filter(argv[2]);
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
