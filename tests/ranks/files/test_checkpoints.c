/* Saving and resuming, on other ranks, strategies and devices. The argument is the device. */
#include "tests/support/model.h"
#include "tests/support/tensors.h"

#include <glob.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

static char folder[64];

static halay_checkpoints *open_in(halay_optimizer *optimizer, halay_checkpoints_options options) {
  halay_checkpoints *checkpoints = NULL;
  options.size = sizeof options;
  OK(halay_checkpoints_open(optimizer, folder, &options, &checkpoints));
  return checkpoints;
}

static size_t count_files(const char *pattern) {
  char path[128];
  glob_t found = {0};
  snprintf(path, sizeof path, "%s/%s", folder, pattern);
  size_t count = glob(path, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
  globfree(&found);
  return count;
}

TEST(a_checkpoint_loads_on_any_ranks_strategy_and_device) {
  static const char *const names[] = {"lamb", "sgd", "adamw", "adam"};
  for (int variant = 0; variant < (job_has_gpu() ? 2 : 4); variant++) {
    scratch_make(folder);
    model_config config = {.optimizer = names[variant],
                           .types = MIXED_TYPES,
                           .strategy = variant == 1 ? "replicated" : "sharded",
                           .reproducible = true};
    model first = model_create(context, config);
    model_train(&first, 0, 2);
    uint64_t saved = model_digest(&first);
    OK(halay_checkpoints_save(open_in(first.optimizer, (halay_checkpoints_options){0})));
    model_train(&first, 2, 3);
    uint64_t later = model_digest(&first);
    model_destroy(&first);

    config.strategy = variant == 0 ? "replicated" : "sharded";
    config.memory = SOME_ADOPTED;
    config.bucket_bytes = 300000;
    halay_context *fewer = context_of_first(ranks > 1 ? ranks - 1 : 1);
    if (fewer) {
      model moved = model_create(fewer, config);
      halay_checkpoints *checkpoints = open_in(moved.optimizer, (halay_checkpoints_options){0});
      OK(halay_checkpoints_load(checkpoints, NULL, NULL));
      assert_int_equal(model_digest(&moved), saved);
      OK(halay_checkpoints_save(checkpoints));
      model_destroy(&moved);
      OK(halay_shutdown(fewer));
    }
    model back = model_create(context, config);
    OK(halay_optimizer_set(back.optimizer, "lr", 5));
    OK(halay_checkpoints_load(open_in(back.optimizer, (halay_checkpoints_options){0}), NULL, NULL));
    model_train(&back, 2, 3);
    assert_int_equal(model_digest(&back), later);
    model_destroy(&back);
    scratch_remove(folder);
  }
}

/* ---- A whole run: 10 steps an epoch, with a warm-up, a sampler and a dynamic loss scale. */

enum { SAMPLES = 77, BATCH = 8, STEPS = 50 };

typedef struct history {
  double rates[STEPS + 1], scales[STEPS + 1], means[STEPS / 10];
  int seen[STEPS / 10][SAMPLES];
} history;

static void run_until(halay_context *ctx, int64_t last_step, bool loads_first, history *notes) {
  halay_optimizer *optimizer = NULL;
  halay_sampler *sampler = NULL;
  halay_callbacks *callbacks = NULL;
  bool was_found = false;
  OK(halay_optimizer_create(ctx, "sgd", NULL, &optimizer));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_optimizer_set(optimizer, "lr", 0.4));
  OK(halay_optimizer_set_loss_scale(optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS,
                                                                   .mode = HALAY_SCALE_DYNAMIC,
                                                                   .scale = 1, .period = 7}));
  halay_checkpoints *checkpoints = open_in(optimizer, (halay_checkpoints_options){0});
  if (loads_first) OK(halay_checkpoints_load(checkpoints, NULL, &was_found));
  OK(halay_sampler_create(ctx, SAMPLES, BATCH, NULL, &sampler));
  OK(halay_checkpoints_track_sampler(checkpoints, "train", sampler));
  OK(halay_callbacks_create(optimizer, &callbacks));
  if (!loads_first) OK(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  OK(halay_callbacks_add_lr_warmup(callbacks, 5, NULL));
  OK(halay_callbacks_add_metric_average(callbacks));
  halay_logs *logs = NULL;
  OK(halay_logs_create(&logs));
  if (!loads_first) OK(halay_checkpoints_load(checkpoints, NULL, &was_found));
  assert_int_equal(was_found, halay_optimizer_steps_taken(optimizer) > 0);

  int64_t epoch = 0;
  int64_t first_batch = 0;
  OK(halay_callbacks_position(callbacks, &epoch, &first_batch));
  assert_int_equal(10 * epoch + first_batch, halay_optimizer_steps_taken(optimizer));
  OK(halay_on_train_begin(callbacks, &(halay_loop){HALAY_LOOP_DEFAULTS, .steps_per_epoch = 10}));
  for (; !halay_should_stop(optimizer); epoch++) {
    OK(halay_on_epoch_begin(callbacks, epoch));
    for (halay_batch batch = {HALAY_BATCH_DEFAULTS}; !halay_should_stop(optimizer);) {
      halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
      OK(halay_sampler_next(sampler, &batch));
      if (batch.global_count == 0) break;
      for (int64_t i = 0; i < batch.count; i++) {
        notes->seen[epoch][batch.samples[i]]++;
        OK(halay_logs_add(logs, "sample", (double)batch.samples[i], 1));
      }
      OK(halay_on_batch_begin(callbacks, batch.index));
      OK(halay_set_sample_weight(optimizer, (double)batch.count));
      if (rank == 0 && halay_optimizer_steps_taken(optimizer) + 1 == last_step)
        OK(halay_request_stop(optimizer));
      OK(halay_step(optimizer, &report));
      notes->rates[report.step] = report.lr;
      notes->scales[report.step] = report.loss_scale;
      OK(halay_on_batch_end(callbacks, logs));
      if (loads_first) OK(halay_checkpoints_save_if_due(checkpoints));
    }
    OK(halay_on_epoch_end(callbacks, logs));
    OK(halay_logs_get(logs, "sample", &notes->means[epoch]));
    halay_logs_clear(logs);
  }
  OK(halay_on_train_end(callbacks, NULL));
  halay_logs_destroy(logs);
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(optimizer));
  halay_callbacks_destroy(callbacks);
}

TEST(a_resumed_run_has_the_rates_scales_samples_and_logs_of_an_unbroken_one) {
  history notes = {0};
  scratch_make(folder);
  run_until(context, 20, false, &notes);
  run_until(context, 23, true, &notes);
  run_until(context, 26, false, &notes);
  halay_context *fewer = context_of_first(ranks > 1 ? ranks - 1 : 1);
  if (fewer) run_until(fewer, STEPS, false, &notes);
  OK(halay_shutdown(fewer));
  MPI_Allreduce(MPI_IN_PLACE, notes.seen, sizeof notes.seen / sizeof(int), MPI_INT, MPI_SUM,
                MPI_COMM_WORLD);
  for (int i = 0; i < STEPS / 10 * SAMPLES; i++)
    assert_int_equal(notes.seen[i / SAMPLES][i % SAMPLES], 1);
  for (int step = 1; step <= STEPS && rank == 0; step++) {
    NEAR(notes.rates[step], 0.4 * (1 + (ranks - 1) * step / 50.0) / ranks, 1e-12);
    NEAR(notes.scales[step], 1 << (step - 1) / 7, 0);
  }
  for (int epoch = 0; epoch < STEPS / 10 && rank == 0; epoch++)
    NEAR(notes.means[epoch], (SAMPLES - 1) / 2.0, 1e-9);
  if (rank == 0 && ranks == 4) NEAR(notes.rates[21], 0.226, 1e-12);
  assert_int_equal(count_files("*"), 3);
  assert_int_equal(count_files("checkpoint-*-step-50"), 1);
  scratch_remove(folder);
}

TEST(blobs_and_variables_are_rank_zeros) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_param *variable = NULL;
  int64_t value = 40 + rank;
  const void *data = NULL;
  size_t bytes = 0;
  OK(halay_optimizer_add_variable(optimizer, "count", HALAY_I64, NULL, 0, NULL, &variable));
  OK(halay_optimizer_commit(optimizer));
  halay_checkpoints *checkpoints = open_in(optimizer, (halay_checkpoints_options){0});
  FAILS(halay_checkpoints_load(checkpoints, NULL, NULL), HALAY_ERROR_FILE, "has no checkpoint");
  OK(halay_upload(optimizer, halay_param_data(variable), &value, sizeof value));
  OK(halay_checkpoints_set_blob(checkpoints, "\"a\"/b\n", &value, sizeof value));
  OK(halay_checkpoints_set_blob(checkpoints, "empty", NULL, 0));
  FAILS(halay_checkpoints_set_blob(checkpoints, "\xff", NULL, 0), HALAY_ERROR_ARGUMENT, "UTF-8");
  OK(halay_checkpoints_save(checkpoints));
  OK(halay_checkpoints_set_blob(checkpoints, "\"a\"/b\n", "later", 5));
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  OK(halay_checkpoints_get_blob(checkpoints, "\"a\"/b\n", &data, &bytes));
  assert_int_equal(bytes, sizeof value);
  assert_int_equal(*(const int64_t *)data, 40);
  OK(halay_download(optimizer, &value, halay_param_data(variable), sizeof value));
  assert_int_equal(value, 40);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(a_save_that_fails_on_one_rank_is_reported_on_all_and_keeps_the_previous) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("adamw", 100000);
  halay_checkpoints *checkpoints = open_in(optimizer, (halay_checkpoints_options){.keep = 1});
  OK(halay_step(optimizer, NULL));
  OK(halay_checkpoints_save(checkpoints));
  OK(halay_checkpoints_wait(checkpoints));
  OK(halay_step(optimizer, NULL));
  struct rlimit usual;
  getrlimit(RLIMIT_FSIZE, &usual);
  if (rank == ranks - 1) setrlimit(RLIMIT_FSIZE, &(struct rlimit){50000, usual.rlim_max});
  OK(halay_checkpoints_save(checkpoints));
  FAILS(halay_checkpoints_wait(checkpoints), HALAY_ERROR_FILE,
        "was not saved: cannot write *.safetensors: File too large");
  setrlimit(RLIMIT_FSIZE, &usual);
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  assert_int_equal(halay_optimizer_steps_taken(optimizer), 1);
  assert_int_equal(count_files("*"), 1);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

static void expect_refusal(halay_optimizer *optimizer, const char *text) {
  float weight = 5;
  put_floats(optimizer, weights_of(optimizer, "w"), HALAY_F32, &weight, 1);
  FAILS(halay_checkpoints_load(open_in(optimizer, (halay_checkpoints_options){0}), NULL, NULL),
        HALAY_ERROR_FILE, text);
  get_floats(optimizer, &weight, weights_of(optimizer, "w"), HALAY_F32, 1);
  NEAR(weight, 5, 0);
  assert_int_equal(halay_optimizer_steps_taken(optimizer), 0);
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_FILE, "has another run's checkpoints");
  OK(halay_optimizer_destroy(optimizer));
}

TEST(another_models_checkpoint_is_refused_and_nothing_changes) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("adamw", 3);
  OK(halay_step(optimizer, NULL));
  OK(halay_checkpoints_save(open_in(optimizer, (halay_checkpoints_options){0})));
  OK(halay_optimizer_destroy(optimizer));
  expect_refusal(one_tensor("adamw", 4),
                 "checkpoint-000001-step-1: this is another model's checkpoint: tensor 'w' is "
                 "float32 [3] there, but float32 [4] here");
  expect_refusal(one_tensor("lamb", 3), "saved by adamw, but this optimizer is lamb");
  optimizer = one_tensor("adamw", 3);
  OK(halay_optimizer_add(optimizer, "head", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  expect_refusal(optimizer, "it has no tensor 'head'");
  scratch_remove(folder);
}

TEST(a_signal_on_one_rank_saves_at_the_next_step_and_stops_all) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints =
      open_in(optimizer, (halay_checkpoints_options){.stops_on_signal = true, .every_steps = 3});
  for (int step = 1; step < 100 && !halay_should_stop(optimizer); step++) {
    if (step == 5 && rank == ranks - 1) raise(SIGUSR1);
    OK(halay_step(optimizer, NULL));
    OK(halay_checkpoints_save_if_due(checkpoints));
  }
  assert_int_equal(count_files("checkpoint-000001-step-3"), 1);
  assert_int_equal(count_files("checkpoint-000002-step-5"), 1);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(a_stop_while_a_rank_has_joined_is_saved_after_the_join) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints =
      open_in(optimizer, (halay_checkpoints_options){.every_steps = 2});
  for (int step = 1; step <= (rank == 1 ? 1 : 9) && !halay_should_stop(optimizer); step++) {
    if (step == 2)
      OK(halay_optimizer_set_loss_scale(
          optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC}));
    if (step == 5) OK(halay_request_stop(optimizer));
    OK(halay_step(optimizer, NULL));
    OK(halay_checkpoints_save_if_due(checkpoints));
  }
  OK(halay_join(context, NULL));
  OK(halay_checkpoints_save_if_due(checkpoints));
  assert_int_equal(count_files("checkpoint-*-step-5"), 1);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(the_end_of_training_saves_only_if_something_has_changed) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints = open_in(optimizer, (halay_checkpoints_options){.keep = 9});
  halay_callbacks *callbacks = NULL;
  int64_t epoch = 0;
  int64_t batch = 0;
  OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  for (int steps = 0; steps < 2; steps++) {
    OK(halay_on_train_begin(callbacks, NULL));
    OK(halay_on_epoch_begin(callbacks, 0));
    OK(halay_on_batch_begin(callbacks, 6));
    if (steps > 0) OK(halay_step(optimizer, NULL));
    OK(halay_on_train_end(callbacks, NULL));
    assert_int_equal(count_files("*"), steps);
  }
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  OK(halay_callbacks_position(callbacks, &epoch, &batch));
  assert_int_equal(batch, 7);
  for (int has_changed = 0; has_changed < 2; has_changed++) {
    OK(halay_on_train_begin(callbacks, NULL));
    if (has_changed && rank == 0) OK(halay_checkpoints_set_blob(checkpoints, "best", "x", 1));
    OK(halay_on_train_end(callbacks, NULL));
    assert_int_equal(count_files("*"), 1 + has_changed);
  }
  halay_callbacks_destroy(callbacks);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(another_runs_checkpoints_are_not_deleted) {
  scratch_make(folder);
  for (int run = 1; run <= 2; run++) {
    halay_optimizer *optimizer = one_tensor("sgd", 1);
    halay_optimizer *second = one_tensor("sgd", 1);
    halay_checkpoints *checkpoints = open_in(optimizer, (halay_checkpoints_options){.keep = 1});
    char same[80];
    snprintf(same, sizeof same, "./%s/", folder);
    FAILS(halay_checkpoints_open(second, same, NULL, &(halay_checkpoints *){NULL}),
          HALAY_ERROR_ARGUMENT, "another optimizer saves to");
    for (int i = 0; i < 2; i++)
      FAILS(halay_checkpoints_save(checkpoints), run == 1 ? HALAY_OK : HALAY_ERROR_FILE,
            run == 1 ? "" : "has another run's checkpoints, up to checkpoint-000002-step-0");
    OK(halay_optimizer_destroy(optimizer));
    OK(halay_optimizer_destroy(second));
    assert_int_equal(count_files("*"), 1);
  }
  scratch_remove(folder);
}

TEST(replicas_that_differ_are_not_saved) {
  if (ranks == 1) skip();
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  put_floats(optimizer, weights_of(optimizer, "w"), HALAY_F32, (float[]){(float)rank}, 1);
  FAILS(halay_checkpoints_save(open_in(optimizer, (halay_checkpoints_options){0})),
        HALAY_ERROR_MISMATCH, "halay_checkpoints_save: rank 0 has weights of 'w'");
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

/* ---- Attachments. */

typedef struct read_values {
  float weights, own;
  halay_status verdict;
} read_values;

static void *get_buffer(void *user, const halay_attachment *attachment) {
  read_values *values = user;
  if (attachment->is_weights) return &values->weights;
  return attachment->name[0] == '0' + rank ? &values->own : NULL;
}

static halay_status check_read(void *user) {
  halay_status verdict = ((read_values *)user)->verdict;
  return verdict == HALAY_OK ? HALAY_OK : halay_fail(verdict, "it is not mine");
}

static halay_status load_attached(halay_checkpoints *checkpoints, read_values *values) {
  halay_attachment_reader reader = {HALAY_ATTACHMENT_READER_DEFAULTS, get_buffer, check_read,
                                    values};
  return halay_checkpoints_load_attached(checkpoints, NULL, &reader, NULL);
}

TEST(attachments_from_the_device_and_the_host_take_the_place_of_the_weights) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  halay_checkpoints *checkpoints = open_in(optimizer, (halay_checkpoints_options){0});
  put_floats(optimizer, grads_of(optimizer, "w"), HALAY_F32, (float[]){10}, 1);
  OK(halay_step(optimizer, NULL));
  float own = (float)rank;
  halay_attachment attached[] = {{HALAY_ATTACHMENT_DEFAULTS, "renamed", HALAY_F32,
                                  .data = weights_of(optimizer, "w"), .is_weights = true,
                                  .rank = ranks - 1},
                                 {HALAY_ATTACHMENT_DEFAULTS, (char[]){(char)('0' + rank), 0},
                                  HALAY_F32, .data = &own, .rank = rank}};
  OK(halay_checkpoints_save_attached(checkpoints, attached, COUNT(attached)));
  own = NAN;
  OK(halay_checkpoints_save_attached(checkpoints, attached, COUNT(attached)));
  FAILS(halay_checkpoints_close(checkpoints), HALAY_ERROR_NOT_FINITE, "'0' or its optimizer state");
  attached[0].rank = ranks;
  FAILS(halay_checkpoints_save_attached(checkpoints, attached, 1), HALAY_ERROR_ARGUMENT,
        "'renamed'");
  OK(halay_checkpoints_close(checkpoints));

  halay_optimizer *next = one_tensor("adamw", 1);
  halay_param *added = NULL;
  OK(halay_optimizer_add(next, "added", HALAY_F32, NULL, 0, &added));
  OK(halay_optimizer_commit(next));
  OK(halay_param_set_update_count(added, 5));
  checkpoints = open_in(next, (halay_checkpoints_options){0});
  read_values values = {.verdict = rank == ranks - 1 ? HALAY_ERROR_FILE : HALAY_OK};
  FAILS(load_attached(checkpoints, &values), HALAY_ERROR_FILE, "step-1: it is not mine");
  assert_int_equal(halay_optimizer_steps_taken(next), 0);
  values = (read_values){.own = -1};
  OK(load_attached(checkpoints, &values));
  float moment = 0;
  OK(halay_param_read_state(halay_optimizer_find(next, "w"), "m", &moment, 1));
  NEAR(moment, 1, 1e-6);
  NEAR(values.weights, -1e-3, 1e-6);
  NEAR(values.own, rank, 0);
  assert_int_equal(halay_param_update_count(added), 0);

  halay_optimizer *counter = NULL;
  OK(halay_optimizer_create(context, "sgd", NULL, &counter));
  OK(halay_optimizer_add_variable(counter, "unused", HALAY_F32, NULL, 0, NULL, NULL));
  OK(halay_optimizer_commit(counter));
  OK(load_attached(open_in(counter, (halay_checkpoints_options){.loads_only = true}), &values));
  OK(halay_step(counter, NULL));
  assert_int_equal(halay_optimizer_steps_taken(counter), 2);
  OK(halay_optimizer_destroy(counter));
  OK(halay_optimizer_destroy(next));
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_checkpoint_loads_on_any_ranks_strategy_and_device),
      cmocka_unit_test(a_resumed_run_has_the_rates_scales_samples_and_logs_of_an_unbroken_one),
      cmocka_unit_test(a_stop_while_a_rank_has_joined_is_saved_after_the_join),
      cmocka_unit_test(the_end_of_training_saves_only_if_something_has_changed),
      cmocka_unit_test(another_runs_checkpoints_are_not_deleted),
      cmocka_unit_test(blobs_and_variables_are_rank_zeros),
      cmocka_unit_test(a_save_that_fails_on_one_rank_is_reported_on_all_and_keeps_the_previous),
      cmocka_unit_test(another_models_checkpoint_is_refused_and_nothing_changes),
      cmocka_unit_test(a_signal_on_one_rank_saves_at_the_next_step_and_stops_all),
      cmocka_unit_test(replicas_that_differ_are_not_saved),
      cmocka_unit_test(attachments_from_the_device_and_the_host_take_the_place_of_the_weights),
  };
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
