/* The built-in callbacks against Horovod's outputs. */
#include "tests/support/cases.h"

static double inverse(void *user, double epoch) { return 1 / (1 + number(user) * epoch); }

static void add_rate_callback(halay_callbacks *callbacks, json_t *spec, double size) {
  double initial_lr = number(at(spec, "initial_lr"));
  bool uncorrected = !json_is_true(at(spec, "momentum_correction"));
  int64_t steps = (int64_t)number(at(spec, "steps_per_epoch"));
  if (has_text(spec, "type", "warmup")) {
    OK(halay_callbacks_add_lr_warmup(
        callbacks, number(at(spec, "warmup_epochs")),
        &(halay_lr_warmup_options){HALAY_LR_WARMUP_DEFAULTS, .initial_lr = initial_lr,
                                   .start_divisor = size, .no_momentum_correction = uncorrected,
                                   .steps_per_epoch = steps}));
    return;
  }
  halay_lr_schedule_options options = {HALAY_LR_SCHEDULE_DEFAULTS,
                                       .user = at(spec, "c"),
                                       .initial_lr = initial_lr,
                                       .start_epoch = (int64_t)number(at(spec, "start_epoch")),
                                       .end_epoch = (int64_t)number(at(spec, "end_epoch")),
                                       .every_batch = !json_is_true(at(spec, "staircase")),
                                       .no_momentum_correction = uncorrected,
                                       .steps_per_epoch = steps};
  if (has_text(spec, "multiplier", "inverse")) options.multiplier = inverse;
  if (has_text(spec, "multiplier", "constant")) options.constant = number(at(spec, "c"));
  if (has_text(spec, "multiplier", "exponential")) options.decay = number(at(spec, "c"));
  OK(halay_callbacks_add_lr_schedule(callbacks, &options));
}

static void replay_epoch(halay_callbacks *callbacks, halay_optimizer *optimizer, json_t *step,
                         double tol) {
  size_t batches = json_array_size(at(step, "in.batch_grads"));
  float *used = zeros(2 * batches, sizeof *used);
  OK(halay_on_epoch_begin(callbacks, (int64_t)number(at(step, "in.epoch"))));
  for (size_t batch = 0; batch < batches; batch++) {
    halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
    OK(halay_on_batch_begin(callbacks, (int64_t)batch));
    read_floats(json_array_get(at(step, "in.batch_grads"), batch),
                halay_param_grad(halay_optimizer_param(optimizer, 0)));
    OK(halay_step(optimizer, &report));
    OK(halay_on_batch_end(callbacks, NULL));
    used[batch] = (float)report.lr;
    used[batches + batch] = (float)report.momentum;
  }
  halay_logs *logs = NULL;
  double value = 0;
  OK(halay_logs_create(&logs));
  OK(halay_on_epoch_end(callbacks, logs));
  expect_floats(at(step, "out.lr"), used, tol);
  expect_floats(at(step, "out.momentum"), used + batches, tol);
  OK(halay_logs_get(logs, "lr", &value));
  expect_number(at(step, "out.logged_lr"), value, tol);
  OK(halay_optimizer_get(optimizer, "momentum", &value));
  expect_number(at(step, "out.momentum_after"), value, tol);
  expect_weights(at(step, "out.weights"), optimizer, tol);
  halay_logs_destroy(logs);
  free(used);
}

static const char *run_rate_case(json_t *one) {
  static const char *const hyperparameters[] = {"lr", "momentum", "nesterov"};
  json_t *options = at(one, "options");
  halay_optimizer *optimizer = NULL;
  halay_callbacks *callbacks = NULL;
  OK(halay_optimizer_create(context, "keras/sgd", NULL, &optimizer));
  for (size_t i = 0; i < COUNT(hyperparameters); i++)
    OK(halay_optimizer_set(optimizer, hyperparameters[i], number(at(options, hyperparameters[i]))));
  add_case_tensors(optimizer, one);
  OK(halay_callbacks_create(optimizer, &callbacks));
  size_t index = 0;
  json_t *item = NULL;
  json_array_foreach(at(options, "callbacks"), index, item)
      add_rate_callback(callbacks, item, number(at(options, "size")));
  json_t *first_epoch = at(json_array_get(at(one, "steps"), 0), "in.batch_grads");
  halay_loop loop = {HALAY_LOOP_DEFAULTS, .steps_per_epoch = (int64_t)json_array_size(first_epoch)};
  OK(halay_on_train_begin(callbacks, &loop));
  json_array_foreach(at(one, "steps"), index, item)
      replay_epoch(callbacks, optimizer, item, number(at(one, "tol")));
  halay_callbacks_destroy(callbacks);
  OK(halay_optimizer_destroy(optimizer));
  return NULL;
}

/* A one-epoch warm-up from 1/2 gives its first batch (1 + 1/P) / 2, which reveals P. */
static void expect_epoch_length(json_t *step) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_callbacks *callbacks = NULL;
  OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_callbacks_add_lr_warmup(
      callbacks, 1,
      &(halay_lr_warmup_options){HALAY_LR_WARMUP_DEFAULTS, .start_divisor = 2, .initial_lr = 1,
                                 .steps_per_epoch = (int64_t)number(at(step, "in.given"))}));
  halay_loop loop = {HALAY_LOOP_DEFAULTS, .steps_per_epoch = (int64_t)number(at(step, "in.steps")),
                     .samples = (int64_t)number(at(step, "in.samples")),
                     .batch_size = (int64_t)number(at(step, "in.batch_size"))};
  if (json_object_get(at(step, "out"), "error")) {
    FAILS(halay_on_train_begin(callbacks, &loop), HALAY_ERROR_ARGUMENT, "steps_per_epoch");
  } else {
    double lr = 0;
    OK(halay_on_train_begin(callbacks, &loop));
    OK(halay_on_epoch_begin(callbacks, 0));
    OK(halay_on_batch_begin(callbacks, 0));
    OK(halay_optimizer_get(optimizer, "lr", &lr));
    expect_number(at(step, "out.steps_per_epoch"), round(1 / (2 * lr - 1)), 0);
  }
  halay_callbacks_destroy(callbacks);
  OK(halay_optimizer_destroy(optimizer));
}

static const char *run_length_case(json_t *one) {
  size_t index = 0;
  json_t *step = NULL;
  json_array_foreach(at(one, "steps"), index, step) expect_epoch_length(step);
  return NULL;
}

static void expect_average(halay_callbacks *callbacks, json_t *step, double tol) {
  halay_logs *logs = NULL;
  size_t index = 0;
  json_t *metric = NULL;
  OK(halay_logs_create(&logs));
  json_array_foreach(json_array_get(at(step, "in.logs_by_rank"), (size_t)rank), index, metric)
      OK(halay_logs_set(logs, json_string_value(at(metric, "name")), number(at(metric, "value"))));
  OK(halay_callbacks_add_metric_average(callbacks));
  OK(halay_on_train_begin(callbacks, NULL));
  OK(halay_on_epoch_begin(callbacks, 0));
  OK(halay_on_epoch_end(callbacks, logs));
  assert_int_equal(halay_logs_count(logs), json_array_size(at(step, "out.logs")));
  json_array_foreach(at(step, "out.logs"), index, metric) {
    double value = 0;
    assert_string_equal(halay_logs_name(logs, index), json_string_value(at(metric, "name")));
    OK(halay_logs_get(logs, halay_logs_name(logs, index), &value));
    expect_number(at(metric, "value"), value, tol);
  }
  halay_logs_destroy(logs);
}

static void expect_broadcast(halay_callbacks *callbacks, halay_optimizer *optimizer, json_t *one,
                             json_t *step) {
  size_t index = 0;
  json_t *data = NULL;
  add_case_tensors(optimizer, one);
  json_array_foreach(json_array_get(at(step, "in.weights_by_rank"), (size_t)rank), index, data)
      read_floats(data, halay_param_data(halay_optimizer_param(optimizer, index)));
  OK(halay_callbacks_add_broadcast(callbacks, (int)number(at(one, "options.root_rank"))));
  OK(halay_on_train_begin(callbacks, NULL));
  expect_weights(at(step, "out.weights"), optimizer, 0);
}

static const char *run_collective_case(json_t *one) {
  int size = (int)number(at(one, "options.size"));
  if (size > ranks) return "it needs more ranks than this job has";
  halay_context *some = context_of_first(size);
  for (size_t i = 0; some && i < json_array_size(at(one, "steps")); i++) {
    json_t *step = json_array_get(at(one, "steps"), i);
    halay_optimizer *optimizer = NULL;
    halay_callbacks *callbacks = NULL;
    OK(halay_optimizer_create(some, "sgd", NULL, &optimizer));
    OK(halay_callbacks_create(optimizer, &callbacks));
    if (has_text(at(one, "options"), "callback", "broadcast"))
      expect_broadcast(callbacks, optimizer, one, step);
    else
      expect_average(callbacks, step, number(at(one, "tol")));
    halay_callbacks_destroy(callbacks);
  }
  OK(halay_shutdown(some));
  return NULL;
}

TEST(rate_callbacks) { for_each_case("lr_callbacks.json", run_rate_case); }
TEST(steps_per_epoch) { for_each_case("steps_per_epoch.json", run_length_case); }
TEST(collective_callbacks) { for_each_case("collective_callbacks.json", run_collective_case); }

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(rate_callbacks),
                                     cmocka_unit_test(steps_per_epoch),
                                     cmocka_unit_test(collective_callbacks)};
  return run_job(tests, COUNT(tests));
}
