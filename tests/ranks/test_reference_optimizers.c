/* The optimizers against other libraries' outputs, in both strategies and over two transports.
 * The argument is the device. */
#include "tests/support/cases.h"

static const char *device_name = "cpu";
static halay_context *message_context;

static bool is_hyperparameter(const char *key) {
  static const char *const others[] = {"optimizer",       "convention",    "replicas", "grad_dtype",
                                       "loss_scale_mode", "loss_scale",    "counter",  "period",
                                       "factor",          "min_loss_scale"};
  for (size_t i = 0; i < COUNT(others); i++)
    if (strcmp(key, others[i]) == 0) return false;
  return true;
}

static void set_options(halay_optimizer *optimizer, json_t *options) {
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach(options, key, value) {
    if (!is_hyperparameter(key)) continue;
    if (!json_is_array(value)) {
      OK(halay_optimizer_set(optimizer, key, number(value)));
      continue;
    }
    const char **patterns = zeros(json_array_size(value), sizeof *patterns);
    for (size_t i = 0; i < json_array_size(value); i++)
      patterns[i] = json_string_value(json_array_get(value, i));
    OK(halay_optimizer_set_patterns(optimizer, key, patterns, json_array_size(value)));
    free(patterns);
  }
}

/* Each element comes from one rank alone, so the sum is exact and still needs every rank. */
static void deal_out_grads(halay_optimizer *optimizer, json_t *grads, halay_dtype dtype,
                           double replicas) {
  for (size_t i = 0; i < json_array_size(grads); i++) {
    halay_param *param = halay_optimizer_param(optimizer, i);
    size_t length = (size_t)halay_param_length(param);
    float *grad = zeros(length, sizeof *grad);
    read_floats(json_array_get(grads, i), grad);
    for (int64_t at = 0; at < halay_param_length(param); at++)
      if (at % ranks != rank) grad[at] = 0;
    put_floats(optimizer, halay_param_grad(param), dtype, grad, (int64_t)length);
    free(grad);
  }
  OK(halay_set_sample_weight(optimizer, rank == 0 ? replicas : 0));
}

static void expect_state(json_t *want, halay_optimizer *optimizer, const char *slot, double tol) {
  for (size_t i = 0; i < json_array_size(want); i++) {
    halay_param *param = halay_optimizer_param(optimizer, i);
    float *values = zeros((size_t)halay_param_length(param), sizeof *values);
    OK(halay_param_read_state(param, slot, values, halay_param_length(param)));
    expect_floats(json_array_get(want, i), values, tol);
    free(values);
  }
}

static void expect_counts(json_t *out, halay_optimizer *optimizer) {
  halay_loss_scale scale = {HALAY_LOSS_SCALE_DEFAULTS};
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_optimizer_get_loss_scale(optimizer, &scale));
  OK(halay_last_step_report(optimizer, &report));
  NEAR(scale.scale, (float)number(at(out, "loss_scale")), 0);
  assert_int_equal(scale.counter, number(at(out, "counter")));
  assert_int_equal(report.step, number(at(out, "t")));
  assert_int_equal(halay_param_update_count(halay_optimizer_param(optimizer, 0)), report.step);
}

/* Checks the statistics that the step reports for the gradient that it applied. */
static void expect_gradients(json_t *want, halay_outfeed *queue, double tol) {
  size_t records = 0;
  OK(halay_outfeed_dequeue(queue, &records));
  for (size_t i = 0; i < json_array_size(want); i++) {
    json_t *g = json_array_get(want, json_array_size(want) - 1 - i);
    double squares = 0;
    int non_finite = 0;
    for (size_t k = 0; k < json_array_size(g); k++) {
      squares += pow(number(json_array_get(g, k)), 2);
      non_finite += !isfinite(number(json_array_get(g, k)));
    }
    halay_outfeed_entry entry = {HALAY_OUTFEED_ENTRY_DEFAULTS};
    OK(halay_outfeed_read(queue, 0, 4 * i, &entry));
    if (non_finite == 0) NEAR(entry.values[0], sqrt(squares), tol * sqrt(squares));
    OK(halay_outfeed_read(queue, 0, 4 * i + 3, &entry));
    NEAR(entry.values[0], non_finite, 0);
  }
}

static bool is_all_finite(json_t *tensors) {
  bool is_finite = true;
  for (size_t i = 0; i < json_array_size(tensors); i++)
    for (size_t k = 0; k < json_array_size(json_array_get(tensors, i)); k++)
      is_finite &= isfinite(number(json_array_get(json_array_get(tensors, i), k))) != 0;
  return is_finite;
}

static void replay(json_t *one, halay_context *where, const char *strategy) {
  json_t *options = at(one, "options");
  json_t *replicas = json_object_get(options, "replicas");
  double tol = number(at(one, "tol"));
  const char *name = has_text(options, "convention", "keras")
                         ? "keras/sgd"
                         : json_string_value(at(options, "optimizer"));
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(
      where, name, &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .strategy = strategy},
      &optimizer));
  set_options(optimizer, options);
  add_case_tensors(optimizer, one);
  halay_dtype dtype = case_dtype(options, "grad_dtype");
  halay_loss_scale scale = case_loss_scale(options);
  scale.max_skips = INT64_MAX;
  OK(halay_optimizer_set_loss_scale(optimizer, &scale));
  halay_outfeed *queue = NULL;
  if (replicas) {
    OK(halay_outfeed_create(where, 0, &queue));
    OK(halay_optimizer_add_outfeed(
        optimizer, queue, &(halay_outfeed_options){HALAY_OUTFEED_DEFAULTS, .mode = "statistics"}));
  }
  size_t index = 0;
  json_t *step = NULL;
  json_array_foreach(at(one, "steps"), index, step) {
    OK(halay_optimizer_set(optimizer, "lr", number(at(step, "in.lr"))));
    deal_out_grads(optimizer, at(step, "in.grads"), dtype, replicas ? number(replicas) : 1);
    halay_status status = halay_step(optimizer, NULL);
    json_t *out = at(step, "out");
    /* Where the other library goes on with NaN weights, Halay fails. On a GPU it fails one call
     * later. */
    if (!is_all_finite(at(out, "weights"))) {
      FAILS(status == HALAY_OK ? halay_optimizer_destroy(optimizer) : status,
            HALAY_ERROR_NOT_FINITE, "ruined the weights");
      break;
    }
    OK(status);
    if (dtype == HALAY_F32)
      expect_weights(at(out, "weights"), optimizer, tol);
    else
      expect_state(at(out, "weights"), optimizer, "master", tol);
    expect_state(json_object_get(out, "m"), optimizer, "m", tol);
    expect_state(json_object_get(out, "v"), optimizer, "v", tol);
    if (replicas) expect_counts(out, optimizer);
    if (replicas) expect_gradients(at(out, "g"), queue, tol);
  }
  OK(halay_optimizer_destroy(optimizer));
}

static const char *run_case(json_t *one) {
  replay(one, context, "sharded");
  replay(one, context, "replicated");
  replay(one, message_context, "sharded");
  replay(one, message_context, "replicated");
  return NULL;
}

static void run_file(const char *file) {
  OK(halay_init(
      &(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device_name, .transport = "messages"},
      &message_context));
  for_each_case(file, run_case);
  OK(halay_shutdown(message_context));
}

TEST(adamw) { run_file("adamw.json"); }
TEST(lamb) { run_file("lamb.json"); }
TEST(muon) { run_file("muon.json"); }
TEST(sgd) { run_file("sgd.json"); }
TEST(train_step) { run_file("train_step.json"); }

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(adamw), cmocka_unit_test(lamb),
                                     cmocka_unit_test(muon), cmocka_unit_test(sgd),
                                     cmocka_unit_test(train_step)};
  if (argc > 1) device_name = argv[1];
  return run_job_on(device_name, tests, COUNT(tests));
}
