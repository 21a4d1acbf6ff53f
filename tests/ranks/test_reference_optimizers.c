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
static void deal_out_grads(halay_optimizer *optimizer, json_t *grads, double replicas) {
  for (size_t i = 0; i < json_array_size(grads); i++) {
    halay_param *param = halay_optimizer_param(optimizer, i);
    size_t length = (size_t)halay_param_length(param);
    float *grad = zeros(length, sizeof *grad);
    read_floats(json_array_get(grads, i), grad);
    for (int64_t at = 0; at < halay_param_length(param); at++)
      if (at % ranks != rank) grad[at] = 0;
    OK(halay_upload(optimizer, halay_param_grad(param), grad, length * sizeof *grad));
    free(grad);
  }
  OK(halay_set_sample_weight(optimizer, rank == 0 ? replicas : 0));
}

static void expect_state(json_t *out, halay_optimizer *optimizer, const char *slot, double tol) {
  json_t *want = json_object_get(out, slot);
  for (size_t i = 0; i < json_array_size(want); i++) {
    halay_param *param = halay_optimizer_param(optimizer, i);
    float *values = zeros((size_t)halay_param_length(param), sizeof *values);
    OK(halay_param_read_state(param, slot, values, halay_param_length(param)));
    expect_floats(json_array_get(want, i), values, tol);
    free(values);
  }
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
  size_t index = 0;
  json_t *step = NULL;
  json_array_foreach(at(one, "steps"), index, step) {
    OK(halay_optimizer_set(optimizer, "lr", number(at(step, "in.lr"))));
    deal_out_grads(optimizer, at(step, "in.grads"), replicas ? number(replicas) : 1);
    OK(halay_step(optimizer, NULL));
    expect_weights(at(step, "out.weights"), optimizer, tol);
    expect_state(at(step, "out"), optimizer, "m", tol);
    expect_state(at(step, "out"), optimizer, "v", tol);
  }
  OK(halay_optimizer_destroy(optimizer));
}

static const char *run_case(json_t *one) {
  json_t *options = at(one, "options");
  if (json_object_get(options, "loss_scale_mode") &&
      !(has_text(options, "loss_scale_mode", "none") && has_text(options, "grad_dtype", "fp32")))
    return "Halay has no loss scale or 16-bit gradients";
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
TEST(sgd) { run_file("sgd.json"); }
TEST(train_step) { run_file("train_step.json"); }

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(adamw), cmocka_unit_test(lamb),
                                     cmocka_unit_test(sgd), cmocka_unit_test(train_step)};
  if (argc > 1) device_name = argv[1];
  return run_job_on(device_name, tests, COUNT(tests));
}
