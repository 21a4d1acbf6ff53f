/* When a run saves by default, what it cannot save, and what a resume must have in common with the
 * run that saved. The argument is the device. */
#include "runtime/checkpoint/checkpoints.h"
#include "tests/support/job.h"

#include <stdio.h>

static char folder[64];

static halay_checkpoints *open_at(halay_optimizer *optimizer, const char *name,
                                  halay_checkpoints_options options) {
  char path[128];
  halay_checkpoints *checkpoints = NULL;
  snprintf(path, sizeof path, "%s/%s", folder, name);
  options.size = sizeof options;
  OK(halay_checkpoints_open(optimizer, path, &options, &checkpoints));
  return checkpoints;
}

static halay_checkpoints *open_plainly(halay_optimizer *optimizer, const char *name) {
  return open_at(optimizer, name, (halay_checkpoints_options){0});
}

static void step(halay_optimizer *optimizer) {
  OK(halay_zero_grad(optimizer));
  OK(halay_step(optimizer, NULL));
}

/* ---- When a save is due. */

TEST(by_default_a_run_saves_at_once_and_then_every_ten_minutes_on_any_ranks_clock) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints = open_plainly(optimizer, "run");
  for (int steps = 1; steps <= 9; steps++) {
    if (rank == ranks - 1) checkpoints->latest_time -= 250;
    step(optimizer);
    assert_int_equal(halay_checkpoints_is_due(checkpoints), steps % 3 == 1);
    OK(halay_checkpoints_save_if_due(checkpoints));
  }
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  assert_int_equal(halay_optimizer_steps_taken(optimizer), 7);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(two_optimizers_save_the_same_steps_by_the_clock) {
  scratch_make(folder);
  halay_optimizer *both[] = {one_tensor("sgd", 1), one_tensor("sgd", 1)};
  halay_checkpoints_options hourly = {.every_seconds = 3600};
  halay_checkpoints *theirs[] = {open_at(both[0], "a", hourly), open_at(both[1], "b", hourly)};
  for (int steps = 1; steps <= 8; steps++)
    for (int i = 0; i < 2; i++) {
      if (steps == 2 + 3 * i) theirs[i]->latest_time -= 3600;
      step(both[i]);
      assert_int_equal(halay_checkpoints_is_due(theirs[i]), steps == 3 || steps == 6);
      OK(halay_checkpoints_save_if_due(theirs[i]));
    }
  for (int i = 0; i < 2; i++) OK(halay_optimizer_destroy(both[i]));
  scratch_remove(folder);
}

/* ---- What cannot be saved. */

TEST(a_name_that_cannot_be_saved_is_refused_before_training) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  open_plainly(optimizer, "run");
  step(optimizer);
  OK(halay_optimizer_add(optimizer, "caf\xe9", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ARGUMENT, "cannot hold the name 'caf");
  OK(halay_optimizer_destroy(optimizer));
  optimizer = one_tensor("sgd", 1);
  OK(halay_optimizer_add(optimizer, "__metadata__", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  FAILS(halay_checkpoints_open(optimizer, folder, NULL, &(halay_checkpoints *){NULL}),
        HALAY_ERROR_ARGUMENT, "cannot hold the name '__metadata__'");
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

/* JSON takes six bytes for each of these characters. */
TEST(a_model_whose_names_no_load_could_read_is_refused_at_the_opening) {
  if (ranks > 1 || halay_gpu_index(context) >= 0) skip();
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  char name[HALAY_MAX_NAME_BYTES + 1] = "";
  memset(name, 1, HALAY_MAX_NAME_BYTES);
  for (int i = 0; i < (100 << 20) / (6 * HALAY_MAX_NAME_BYTES); i++) {
    name[snprintf(name, sizeof name, "%d", i)] = 1;
    OK(halay_optimizer_add_variable(optimizer, name, HALAY_U8, NULL, 0, NULL, NULL));
  }
  OK(halay_optimizer_commit(optimizer));
  FAILS(halay_checkpoints_open(optimizer, folder, NULL, &(halay_checkpoints *){NULL}),
        HALAY_ERROR_FILE, "MiB of names, but may list 100");
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(values_that_are_not_finite_never_replace_a_checkpoint_but_a_mask_is_saved) {
  for (halay_dtype dtype = HALAY_F32; dtype <= HALAY_BF16; dtype++) {
    scratch_make(folder);
    halay_optimizer *optimizer = one_typed_tensor("sgd", dtype, 1, NULL);
    OK(halay_optimizer_add_variable(optimizer, "mask", dtype, NULL, 0, NULL, NULL));
    OK(halay_optimizer_commit(optimizer));
    halay_checkpoints *checkpoints =
        open_at(optimizer, "run", (halay_checkpoints_options){.keep = 1});
    step(optimizer);
    const struct {
      const char *name, *error;
      float value;
    } writes[] = {{"mask", NULL, -INFINITY},
                  {"mask", "'mask' or its", NAN},
                  {"mask", "'mask' or its", -NAN},
                  {"w", "'w' or its", INFINITY}};
    for (size_t i = 0; i < COUNT(writes); i++) {
      float mask = 0;
      put_floats(optimizer, weights_of(optimizer, writes[i].name), dtype, &writes[i].value, 1);
      OK(halay_checkpoints_save(checkpoints));
      if (writes[i].error)
        FAILS(halay_checkpoints_wait(checkpoints), HALAY_ERROR_NOT_FINITE, writes[i].error);
      OK(halay_checkpoints_load(checkpoints, NULL, NULL));
      get_floats(optimizer, &mask, weights_of(optimizer, "mask"), dtype, 1);
      assert_true(mask == -INFINITY);
    }
    OK(halay_optimizer_destroy(optimizer));
    scratch_remove(folder);
  }
}

/* ---- Going on after a step that was not finite. */

static halay_status step_with(halay_optimizer *optimizer, float gradient) {
  put_floats(optimizer, grads_of(optimizer, "w"), HALAY_F32, &gradient, 1);
  return halay_step(optimizer, NULL);
}

TEST(a_stop_is_saved_though_its_step_was_dropped) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints =
      open_at(optimizer, "run", (halay_checkpoints_options){.every_steps = 99});
  OK(halay_optimizer_set(optimizer, "max_grad_norm", 1));
  OK(halay_request_stop(optimizer));
  int errors = 0;
  for (int steps = 0; !halay_should_stop(optimizer); steps++) {
    assert_true(steps < 2);
    halay_status status = step_with(optimizer, steps == 0 ? NAN : 1);
    if (status == HALAY_OK) status = halay_checkpoints_save_if_due(checkpoints);
    errors += status == HALAY_ERROR_NOT_FINITE;
  }
  assert_int_equal(errors, 1);
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(after_a_load_in_mid_batch_the_hooks_begin_again_at_its_epoch) {
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints =
      open_at(optimizer, "run", (halay_checkpoints_options){.every_steps = 1});
  halay_callbacks *callbacks = NULL;
  OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  for (int64_t round = 0; round < 3; round++) {
    int64_t epoch = 0;
    int64_t batch = 0;
    OK(halay_callbacks_position(callbacks, &epoch, &batch));
    assert_int_equal(batch, round);
    if (round != 1) OK(halay_on_train_begin(callbacks, NULL));
    OK(halay_on_epoch_begin(callbacks, epoch));
    OK(halay_on_batch_begin(callbacks, batch));
    OK(step_with(optimizer, 1));
    OK(halay_on_batch_end(callbacks, NULL));
    OK(halay_on_batch_begin(callbacks, batch + 1));
    step_with(optimizer, NAN);
    OK(halay_checkpoints_load(checkpoints, NULL, NULL));
    FAILS(halay_on_batch_end(callbacks, NULL), HALAY_ERROR_ORDER, "a load has replaced this batch");
  }
  halay_callbacks_destroy(callbacks);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(a_nan_in_one_ranks_replica_fails_the_step_on_all) {
  if (halay_gpu_index(context) >= 0) skip();
  halay_optimizer *optimizer = one_typed_tensor(
      "sgd", HALAY_F32, 1,
      &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .strategy = "replicated"});
  step(optimizer);
  if (rank == ranks - 1) weights_of(optimizer, "w")[0] = NAN;
  FAILS(step_with(optimizer, 1), HALAY_ERROR_NOT_FINITE, "in step 2");
  OK(halay_optimizer_destroy(optimizer));
}

/* ---- What a resume must match. */

typedef struct setup {
  halay_optimizer_options options;
  halay_loss_scale scale;
  const char *data, *sampler;
  bool has_callbacks;
} setup;

/* Resumes, steps and saves. If `error` is given, the step must fail with it until `change` is
 * allowed. */
static void resume(setup with, const char *change, const char *error) {
  halay_sampler *sampler = NULL;
  halay_callbacks *callbacks = NULL;
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  with.options.size = sizeof with.options;
  with.scale.size = sizeof with.scale;
  halay_optimizer *optimizer = one_typed_tensor("sgd", HALAY_F32, 1, &with.options);
  OK(halay_optimizer_set_loss_scale(optimizer, &with.scale));
  halay_checkpoints *checkpoints = open_plainly(optimizer, "run");
  OK(halay_checkpoints_load(checkpoints, NULL, &(bool){false}));
  OK(halay_checkpoints_require_same(checkpoints, "data", with.data));
  OK(halay_sampler_create(context, 100, 10, NULL, &sampler));
  if (with.sampler) OK(halay_checkpoints_track_sampler(checkpoints, with.sampler, sampler));
  if (with.has_callbacks && rank == 0) OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_zero_grad(optimizer));
  if (error) {
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_FILE, error);
    FAILS(halay_checkpoints_save(checkpoints), HALAY_ERROR_FILE, change);
    OK(halay_checkpoints_allow_change(checkpoints, change));
  }
  OK(halay_step(optimizer, &report));
  NEAR(report.loss_scale, with.scale.mode ? with.scale.scale : 1, 0);
  OK(halay_checkpoints_save(checkpoints));
  halay_callbacks_destroy(callbacks);
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(each_difference_is_an_error_until_the_program_allows_it) {
  scratch_make(folder);
  setup now = {.options.reproducible = true, .data = "wiki"};
  resume(now, NULL, NULL);
  now.data = "news";
  resume(now, "data", "saved with data = wiki, but this run has news");
  now.options.reproducible = false;
  resume(now, "reproducible", "reproducible = on, but this run has off");
  now.options.compression = HALAY_COMPRESS_BF16;
  resume(now, "compression", "compression = none, but this run has bfloat16");
  now.scale = (halay_loss_scale){.mode = HALAY_SCALE_DYNAMIC, .scale = 8};
  resume(now, "loss scale", "loss scale = none, but this run has dynamic");
  now.scale.mode = HALAY_SCALE_STATIC;
  resume(now, "loss scale", "loss scale = dynamic, but this run has static 8");
  now.scale.scale = 64;
  resume(now, "loss scale", "loss scale = static 8, but this run has static 64");
  now.sampler = "train";
  resume(now, "sampler train", "has no state for the sampler train");
  now.has_callbacks = true;
  resume(now, "callbacks", "has no state for the callbacks");
  resume(now, NULL, NULL);
  now.sampler = NULL;
  resume(now, "sampler train", "has the state of the sampler train, but this run does not track");
  scratch_remove(folder);
}

TEST(other_weights_or_another_samplers_order_need_to_be_allowed) {
  char path[128];
  scratch_make(folder);
  snprintf(path, sizeof path, "%s/run/checkpoint-000001-step-1", folder);
  resume((setup){.data = "wiki", .sampler = "train"}, NULL, NULL);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints = open_plainly(optimizer, "run");
  halay_sampler *sampler = NULL;
  OK(halay_sampler_create(context, 300, 10, NULL, &sampler));
  OK(halay_checkpoints_track_sampler(checkpoints, "train", sampler));
  FAILS(halay_checkpoints_load(checkpoints, NULL, NULL), HALAY_ERROR_FILE,
        "saved with 100 samples");
  OK(halay_checkpoints_allow_change(checkpoints, "sampler train"));
  OK(halay_checkpoints_load(checkpoints, NULL, NULL));
  FAILS(halay_optimizer_load_weights(optimizer, path, NULL), HALAY_ERROR_ORDER,
        "would replace those of step 1");
  OK(halay_checkpoints_allow_change(checkpoints, "weights"));
  OK(halay_optimizer_load_weights(optimizer, path, NULL));
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(two_optimizers_resume_from_one_step) {
  scratch_make(folder);
  for (int round = 0; round < 3; round++) {
    halay_optimizer *both[] = {one_tensor("sgd", 1), one_tensor("sgd", 1)};
    halay_checkpoints *theirs[] = {open_plainly(both[0], "a"), open_plainly(both[1], "b")};
    OK(halay_checkpoints_load(theirs[0], NULL, &(bool){false}));
    if (round > 0) {
      FAILS(halay_checkpoints_load(theirs[1], NULL, &(bool){false}), HALAY_ERROR_FILE,
            round == 1 ? "/b would resume from step 0, but */a resumed from step 1"
                       : "/b would resume from step 1, but */a resumed from step 2");
      assert_int_equal(halay_optimizer_steps_taken(both[1]), 0);
      OK(halay_checkpoints_allow_change(theirs[1], "steps"));
    }
    OK(halay_checkpoints_load(theirs[1], NULL, &(bool){false}));
    for (int i = 0; i < (round == 0 ? 1 : 2); i++) {
      step(both[i]);
      OK(halay_checkpoints_save(theirs[i]));
    }
    for (int i = 0; i < 2; i++) OK(halay_optimizer_destroy(both[i]));
  }
  scratch_remove(folder);
}

TEST(a_load_from_elsewhere_begins_a_new_run_even_from_the_same_runs_checkpoint) {
  char elsewhere[128];
  char path[128];
  scratch_make(folder);
  snprintf(elsewhere, sizeof elsewhere, "%s/best", folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints =
      open_at(optimizer, "run", (halay_checkpoints_options){.keep = 1});
  for (int number = 1; number <= 3; number++) {
    if (number == 3) OK(halay_checkpoints_load(checkpoints, elsewhere, NULL));
    OK(halay_checkpoints_save(checkpoints));
    OK(halay_checkpoints_wait(checkpoints));
    snprintf(path, sizeof path, "%s/run/checkpoint-000001-step-0", folder);
    if (number == 1 && rank == 0) assert_int_equal(rename(path, elsewhere), 0);
  }
  snprintf(path, sizeof path, "%s/run/checkpoint-000002-step-0", folder);
  OK(halay_checkpoints_load(checkpoints, path, NULL));
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

TEST(with_loads_only_a_job_trains_beside_the_one_that_saves) {
  scratch_make(folder);
  halay_context *main_context = context;
  halay_optimizer *saver = one_tensor("sgd", 1);
  halay_checkpoints *savers = open_plainly(saver, "run");
  OK(halay_checkpoints_save(savers));
  OK(halay_checkpoints_wait(savers));
  context = context_of_first(ranks);
  halay_optimizer *reader = one_tensor("sgd", 1);
  halay_checkpoints *readers =
      open_at(reader, "run", (halay_checkpoints_options){.loads_only = true});
  OK(halay_checkpoints_load(readers, NULL, NULL));
  step(reader);
  FAILS(halay_checkpoints_save(readers), HALAY_ERROR_ORDER, "opened with loads_only");
  OK(halay_shutdown(context));
  context = main_context;
  OK(halay_optimizer_destroy(saver));
  scratch_remove(folder);
}

TEST(many_blobs_are_saved_and_loaded_by_name) {
  enum { BLOBS = 20000 };
  scratch_make(folder);
  for (int loads = 0; loads < 2; loads++) {
    halay_optimizer *optimizer = one_tensor("sgd", 1);
    halay_checkpoints *checkpoints = open_plainly(optimizer, "run");
    if (loads) OK(halay_checkpoints_load(checkpoints, NULL, NULL));
    for (int i = 0; i < BLOBS; i++) {
      char name[16];
      const void *data = NULL;
      size_t bytes = 0;
      snprintf(name, sizeof name, "%d", i);
      if (!loads) OK(halay_checkpoints_set_blob(checkpoints, name, &i, sizeof i));
      OK(halay_checkpoints_get_blob(checkpoints, name, &data, &bytes));
      assert_int_equal(bytes, sizeof i);
      assert_memory_equal(data, &i, sizeof i);
    }
    if (!loads) OK(halay_checkpoints_save(checkpoints));
    OK(halay_optimizer_destroy(optimizer));
  }
  scratch_remove(folder);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(
          by_default_a_run_saves_at_once_and_then_every_ten_minutes_on_any_ranks_clock),
      cmocka_unit_test(two_optimizers_save_the_same_steps_by_the_clock),
      cmocka_unit_test(a_name_that_cannot_be_saved_is_refused_before_training),
      cmocka_unit_test(a_model_whose_names_no_load_could_read_is_refused_at_the_opening),
      cmocka_unit_test(values_that_are_not_finite_never_replace_a_checkpoint_but_a_mask_is_saved),
      cmocka_unit_test(a_stop_is_saved_though_its_step_was_dropped),
      cmocka_unit_test(after_a_load_in_mid_batch_the_hooks_begin_again_at_its_epoch),
      cmocka_unit_test(a_nan_in_one_ranks_replica_fails_the_step_on_all),
      cmocka_unit_test(each_difference_is_an_error_until_the_program_allows_it),
      cmocka_unit_test(other_weights_or_another_samplers_order_need_to_be_allowed),
      cmocka_unit_test(two_optimizers_resume_from_one_step),
      cmocka_unit_test(a_load_from_elsewhere_begins_a_new_run_even_from_the_same_runs_checkpoint),
      cmocka_unit_test(with_loads_only_a_job_trains_beside_the_one_that_saves),
      cmocka_unit_test(many_blobs_are_saved_and_loaded_by_name),
  };
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
