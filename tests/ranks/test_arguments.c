/* Bad arguments and calls out of order must give a status and a message. Presets must have the
 * defaults of the libraries that they are named after. */
#include "tests/support/job.h"

#define BAD(call, text) FAILS(call, HALAY_ERROR_ARGUMENT, text)
#define NULL_IN(function, name, ...) BAD(function(__VA_ARGS__), #function ": '" name "' is NULL")
#define GIVES(value, function, ...)                                                                \
  BAD(function(__VA_ARGS__) == (value) ? HALAY_ERROR_ARGUMENT : HALAY_OK, #function "*is NULL")

static halay_optimizer *empty(const char *name) {
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, name, NULL, &optimizer));
  return optimizer;
}

TEST(null_pointers_to_the_optimizer) {
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  halay_optimizer *made = NULL;
  halay_group *group = halay_optimizer_group(optimizer, 0);
  double number = 0;
  NULL_IN(halay_init, "context", NULL, NULL);
  NULL_IN(halay_optimizer_create, "context", NULL, "adamw", NULL, &made);
  NULL_IN(halay_optimizer_create, "name", context, NULL, NULL, &made);
  NULL_IN(halay_optimizer_create, "optimizer", context, "adamw", NULL, NULL);
  NULL_IN(halay_optimizer_set, "optimizer", NULL, "lr", 1);
  BAD(halay_optimizer_set(optimizer, NULL, 1), "is NULL");
  NULL_IN(halay_optimizer_get, "optimizer", NULL, "lr", &number);
  NULL_IN(halay_optimizer_get, "value", optimizer, "lr", NULL);
  NULL_IN(halay_optimizer_set_patterns, "patterns", optimizer, "no_decay", NULL, 1);
  BAD(halay_optimizer_set_patterns(optimizer, "no_decay", (const char *[]){NULL}, 1), "is NULL");
  NULL_IN(halay_optimizer_add_group, "group", optimizer, NULL);
  NULL_IN(halay_group_set, "group", NULL, "lr", 1);
  NULL_IN(halay_group_get, "value", group, "lr", NULL);
  NULL_IN(halay_group_set_lr_corrected, "group", NULL, 1);
  NULL_IN(halay_optimizer_commit, "optimizer", NULL);
  NULL_IN(halay_optimizer_broadcast, "optimizer", NULL, 0);
  NULL_IN(halay_zero_grad, "optimizer", NULL);
  NULL_IN(halay_discard_batch, "optimizer", NULL);
  NULL_IN(halay_optimizer_roll_back, "optimizer", NULL);
  NULL_IN(halay_accumulate, "optimizer", NULL);
  NULL_IN(halay_set_sample_weight, "optimizer", NULL, 1);
  NULL_IN(halay_step, "optimizer", NULL, NULL);
  NULL_IN(halay_optimizer_memory, "report", optimizer, NULL);
  OK(halay_optimizer_destroy(NULL));
  OK(halay_shutdown(NULL));
}

TEST(null_pointers_to_tensors_logs_and_hooks) {
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  halay_param *param = halay_optimizer_find(optimizer, "w");
  halay_callbacks *callbacks = NULL;
  float value = 0;
  NULL_IN(halay_optimizer_add, "optimizer", NULL, "x", HALAY_F32, NULL, 0, NULL);
  NULL_IN(halay_optimizer_add, "name", optimizer, NULL, HALAY_F32, NULL, 0, NULL);
  NULL_IN(halay_param_set_group, "group", param, NULL);
  NULL_IN(halay_param_set_has_grad, "param", NULL, true);
  NULL_IN(halay_param_mark_written, "param", NULL);
  NULL_IN(halay_param_read_state, "param", NULL, "m", &value, 1);
  NULL_IN(halay_param_read_state, "values", param, "m", NULL, 1);
  NULL_IN(halay_param_write_state, "values", param, "m", NULL, 1);
  NULL_IN(halay_param_set_update_count, "param", NULL, 1);
  NULL_IN(halay_logs_create, "logs", NULL);
  NULL_IN(halay_logs_set, "logs", NULL, "loss", 1);
  NULL_IN(halay_logs_average, "logs", context, NULL);
  NULL_IN(halay_callbacks_create, "optimizer", NULL, &callbacks);
  NULL_IN(halay_callbacks_add, "callbacks", NULL, NULL, NULL, NULL);
  NULL_IN(halay_callbacks_add_broadcast, "callbacks", NULL, 0);
  NULL_IN(halay_callbacks_add_metric_average, "callbacks", NULL);
  NULL_IN(halay_callbacks_add_lr_schedule, "callbacks", NULL, NULL);
  NULL_IN(halay_callbacks_add_lr_warmup, "callbacks", NULL, 5, NULL);
  NULL_IN(halay_on_train_begin, "callbacks", NULL, NULL);
  NULL_IN(halay_on_epoch_begin, "callbacks", NULL, 0);
  NULL_IN(halay_on_batch_begin, "callbacks", NULL, 0);
  NULL_IN(halay_on_batch_end, "callbacks", NULL, NULL);
  NULL_IN(halay_on_epoch_end, "callbacks", NULL, NULL);
  NULL_IN(halay_on_train_end, "callbacks", NULL, NULL);
}

TEST(null_pointers_to_calls_that_return_a_value) {
  GIVES(-1, halay_rank, NULL);
  GIVES(-1, halay_size, NULL);
  GIVES(-1, halay_local_rank, NULL);
  GIVES(-1, halay_local_size, NULL);
  GIVES(-1, halay_host_count, NULL);
  GIVES(-1, halay_thread_count, NULL);
  GIVES(NULL, halay_kernels_name, NULL);
  GIVES(NULL, halay_transport_name, NULL);
  GIVES(NULL, halay_optimizer_context, NULL);
  GIVES(NULL, halay_optimizer_group, NULL, 0);
  GIVES(0, halay_optimizer_group_count, NULL);
  GIVES(NULL, halay_optimizer_find, NULL, "w");
  GIVES(NULL, halay_optimizer_param, NULL, 0);
  GIVES(0, halay_optimizer_param_count, NULL);
  GIVES(NULL, halay_param_name, NULL);
  GIVES(-1, halay_param_length, NULL);
  GIVES(NULL, halay_param_data, NULL);
  GIVES(NULL, halay_param_grad, NULL);
  GIVES(-1, halay_param_update_count, NULL);
  GIVES(0, halay_logs_count, NULL);
  GIVES(NULL, halay_logs_name, NULL, 0);
}

TEST(unknown_names_list_the_known_ones) {
  halay_optimizer *optimizer = NULL;
  halay_context *other = NULL;
  float value = 0;
  BAD(halay_optimizer_create(context, "AdamW", NULL, &optimizer),
      "unknown optimizer 'AdamW'*adamw, *adam, *sgd, *lamb, *graphcore-bert/LAMB");
  BAD(halay_optimizer_create(
          context, "lamb", &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .strategy = "zero"},
          &optimizer),
      "'zero'*auto, sharded, hybrid, replicated");
  optimizer = one_tensor("sgd", 1);
  BAD(halay_optimizer_set(optimizer, "beta1", 0.9), "SGD hyperparameter 'beta1'*lr*momentum");
  BAD(halay_optimizer_set_patterns(optimizer, "no_adapt", NULL, 0), "'no_adapt'*: no_decay");
  BAD(halay_param_read_state(halay_optimizer_find(optimizer, "w"), "v", &value, 1), "'v'*: m");
  BAD(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .kernels = "sse"}, &other),
      "halay_options.kernels 'sse'*avx2, avx512, neon");
  assert_null(halay_optimizer_find(optimizer, "nope"));
  assert_non_null(strstr(halay_last_error(), "'nope'"));
}

TEST(bad_tensors) {
  halay_optimizer *optimizer = empty("adamw");
  static float memory[8];
  char long_name[HALAY_MAX_NAME_BYTES + 2] = "";
  memset(long_name, 'x', sizeof long_name - 1);
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  BAD(halay_optimizer_add_variable(optimizer, "w", HALAY_F32, NULL, 0, NULL, NULL), "already*'w'");
  BAD(halay_optimizer_add(optimizer, "", HALAY_F32, NULL, 0, NULL), "name is empty");
  BAD(halay_optimizer_add(optimizer, long_name, HALAY_F32, NULL, 0, NULL), "longer than 1024");
  BAD(halay_optimizer_add(optimizer, "x", HALAY_F32, NULL, 1, NULL), "shape of tensor 'x' is NULL");
  BAD(halay_optimizer_add(optimizer, "x", HALAY_F32, NULL, -1, NULL), "'x' has -1 dimensions");
  BAD(halay_optimizer_add(optimizer, "x", HALAY_F32, NULL, 17, NULL), "'x' has 17 dimensions");
  BAD(halay_optimizer_add(optimizer, "x", HALAY_F32, (int64_t[]){2, -3}, 2, NULL),
      "'x' is negative");
  BAD(halay_optimizer_add(optimizer, "x", HALAY_F32, (int64_t[]){4, INT64_MAX}, 2, NULL), "2^38");
  BAD(halay_optimizer_add(optimizer, "x", (halay_dtype)99, NULL, 0, NULL), "unknown dtype 99");
  FAILS(halay_optimizer_add(optimizer, "x", HALAY_I32, NULL, 0, NULL), HALAY_ERROR_UNSUPPORTED,
        "'x' is int32");
  BAD(halay_optimizer_adopt(optimizer, "x", HALAY_F32, NULL, 0, memory, NULL, NULL),
      "gradient*NULL");
  BAD(halay_optimizer_adopt(optimizer, "x", HALAY_F32, NULL, 0, (char *)memory + 1, memory + 4,
                            NULL),
      "not aligned");
  assert_int_equal(halay_optimizer_param_count(optimizer), 1);

  OK(halay_optimizer_adopt(optimizer, "a", HALAY_F32, (int64_t[]){2}, 1, memory, memory + 4, NULL));
  OK(halay_optimizer_adopt(optimizer, "b", HALAY_F32, (int64_t[]){2}, 1, memory + 1, memory + 6,
                           NULL));
  BAD(halay_optimizer_commit(optimizer), "the data of 'a' overlaps the data of 'b'");

  optimizer = empty("adamw");
  OK(halay_optimizer_add(optimizer, "huge", HALAY_F32, (int64_t[]){1 << 19, 1 << 19}, 2, NULL));
  FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_RESOURCE, "the model needs * GiB");
}

TEST(bad_values) {
  static const char *const names[] = {"lr",  "weight_decay", "max_grad_norm",    "beta1",
                                      "eps", "beta2",        "weight_norm_clip", "debias"};
  const double values[] = {NAN, INFINITY, -INFINITY, -1, 1e39};
  halay_optimizer *optimizer = one_tensor("lamb", 2);
  halay_param *param = halay_optimizer_find(optimizer, "w");
  for (size_t i = 0; i < COUNT(values); i++) {
    for (size_t name = 0; name < COUNT(names); name++)
      BAD(halay_optimizer_set(optimizer, names[name], values[i]), names[name]);
    BAD(halay_set_sample_weight(optimizer, values[i]), "sample weight");
  }
  BAD(halay_optimizer_set(optimizer, "beta2", 1), "below 1");
  BAD(halay_group_set(halay_optimizer_group(optimizer, 0), "max_grad_norm", 1), "all groups");
  BAD(halay_optimizer_set_patterns(optimizer, "no_decay", (const char *[]){"a", "(b"}, 2), "'(b'");
  BAD(halay_optimizer_broadcast(optimizer, -1), "the root is -1");
  BAD(halay_optimizer_broadcast(optimizer, ranks), "the root is");
  BAD(halay_param_write_state(param, "m", (float[]){1}, 1), "length is 1, but 'w' has 2");
  BAD(halay_param_set_update_count(param, -1), "cannot be -1");
  BAD(halay_param_set_group(param, halay_optimizer_group(empty("lamb"), 0)),
      "different optimizers");
  BAD(halay_optimizer_set(empty("keras/sgd"), "dampening", 0.1), "0 in Keras's SGD");
  OK(halay_step(optimizer, NULL));
  NEAR(weights_of(optimizer, "w")[0], 0, 0);

  optimizer = one_tensor("sgd", 1);
  OK(halay_optimizer_set(optimizer, "nesterov", 1));
  BAD(halay_step(optimizer, NULL), "nesterov needs momentum");
}

TEST(calls_out_of_order) {
  halay_optimizer *optimizer = empty("adamw");
  halay_param *param = NULL;
  float value = 0;
  FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_ORDER, "no tensor");
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, "add tensors");
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, &param));
  assert_null(halay_param_data(param));
  assert_non_null(strstr(halay_last_error(), "'w' has no memory until"));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, "halay_step*commit first");
  FAILS(halay_accumulate(optimizer), HALAY_ERROR_ORDER, "commit first");
  FAILS(halay_zero_grad(optimizer), HALAY_ERROR_ORDER, "commit first");
  FAILS(halay_optimizer_broadcast(optimizer, 0), HALAY_ERROR_ORDER, "commit first");
  FAILS(halay_param_read_state(param, "m", &value, 1), HALAY_ERROR_ORDER, "commit first");
  OK(halay_optimizer_commit(optimizer));
  OK(halay_accumulate(optimizer));
  FAILS(halay_optimizer_add(optimizer, "x", HALAY_F32, NULL, 0, NULL), HALAY_ERROR_ORDER,
        "accumulated gradients are waiting");
  OK(halay_step(optimizer, NULL));
}

TEST(option_structs_of_older_and_newer_releases) {
  halay_optimizer *optimizer = NULL;
  BAD(halay_optimizer_create(context, "sgd", &(halay_optimizer_options){0}, &optimizer),
      "size is 0");
  halay_optimizer_options older = {.size = sizeof(size_t), .strategy = "not read"};
  OK(halay_optimizer_create(context, "sgd", &older, &optimizer));
  struct {
    halay_optimizer_options known;
    size_t added;
  } newer = {{.size = sizeof newer}, 0};
  OK(halay_optimizer_create(context, "sgd", &newer.known, &optimizer));
  newer.added = 1;
  FAILS(halay_optimizer_create(context, "sgd", &newer.known, &optimizer), HALAY_ERROR_UNSUPPORTED,
        "newer than Halay");

  halay_step_report report = {.size = offsetof(halay_step_report, lr), .lr = -7};
  OK(halay_step(one_tensor("sgd", 1), &report));
  assert_int_equal(report.step, 1);
  NEAR(report.lr, -7, 0);
}

TEST(settings_come_from_the_environment_unless_given) {
  halay_context *other = NULL;
  setenv("HALAY_KERNELS", " Reference\r", 1);
  setenv("HALAY_THREADS", "5", 1);
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .threads = 2}, &other));
  assert_string_equal(halay_kernels_name(other), "reference");
  assert_int_equal(halay_thread_count(other), 2);
  OK(halay_shutdown(other));
  setenv("HALAY_THREADS", "1.5", 1);
  BAD(halay_init(NULL, &other), "HALAY_THREADS is '1.5', but must be a whole number");
  assert_null(other);
  unsetenv("HALAY_THREADS");
  unsetenv("HALAY_KERNELS");
}

/* `defaults` is "name=value name=value". */
static void expect_defaults(const char *preset, const char *defaults) {
  halay_optimizer *optimizer = empty(preset);
  char *text = strdup(defaults);
  for (char *rest = text; rest;) {
    double value = 0;
    OK(halay_optimizer_get(optimizer, strsep(&rest, "="), &value));
    NEAR(value, strtod(strsep(&rest, " "), NULL), 0);
  }
  free(text);
}

TEST(presets_have_their_libraries_defaults) {
#define ADAM "lr=1e-3 beta1=0.9 beta2=0.999 "
#define LAMB ADAM "eps=1e-6 debias=1 grad_averaging=1 trust_clip=0 weight_norm_clip=0 l2_decay=0 "
  static const char *const presets[][3] = {
      {"adamw", "pytorch/adamw",
       ADAM "eps=1e-8 weight_decay=0.01 decay_times_lr=1 eps_hat=0 max_grad_norm=0"},
      {"graphcore/adamw", "graphcore-bert/AdamW",
       ADAM "eps=1e-6 weight_decay=0 decay_times_lr=0 eps_hat=0"},
      {"adam", "pytorch/adam", ADAM "eps=1e-8 weight_decay=0 max_grad_norm=0"},
      {"tfaddons/adamw", NULL, ADAM "eps=1e-7 weight_decay=nan decay_times_lr=0 eps_hat=1"},
      {"keras/adamw", NULL, ADAM "eps=1e-7 weight_decay=0.004 decay_times_lr=1 eps_hat=1"},
      {"lamb", "optax/lamb", LAMB "weight_decay=0 max_grad_norm=0 always_adapt=1 apply_fp16=0"},
      {"graphcore/lamb", NULL, LAMB "weight_decay=0 max_grad_norm=0 always_adapt=1 apply_fp16=0"},
      {"timm/lamb", "apex/lamb", LAMB "weight_decay=0.01 max_grad_norm=1 always_adapt=0"},
      {"graphcore-bert/LAMB", NULL, LAMB "weight_decay=0 always_adapt=1 apply_fp16=1"},
      {"sgd", "pytorch/sgd", "lr=1e-3 momentum=0 dampening=0 nesterov=0 weight_decay=0"},
      {"keras/sgd", NULL, "lr=0.01 momentum=0 nesterov=0"},
  };
  for (size_t i = 0; i < COUNT(presets); i++)
    for (int alias = 0; alias < 2 && presets[i][alias]; alias++)
      expect_defaults(presets[i][alias], presets[i][2]);
  halay_optimizer *optimizer = empty("tfaddons/adamw");
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  BAD(halay_optimizer_commit(optimizer), "no default weight_decay");
}

TEST(the_bert_preset_decays_gamma_but_does_not_adapt_it) {
  static const char *const names[] = {"kernel", "gamma", "beta", "bias"};
  /* With a zero gradient the update is the weight decay alone, and a tensor that LAMB adapts
   * shrinks by the learning rate. */
  const float expected[] = {4 * (1 - 0.5F), 4 * (1 - 0.5F * 0.25F), 4, 4};
  halay_optimizer *optimizer = empty("graphcore-bert/LAMB");
  OK(halay_optimizer_set(optimizer, "lr", 0.5));
  OK(halay_optimizer_set(optimizer, "weight_decay", 0.25));
  for (size_t i = 0; i < COUNT(names); i++)
    OK(halay_optimizer_add(optimizer, names[i], HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  for (size_t i = 0; i < COUNT(names); i++) weights_of(optimizer, names[i])[0] = 4;
  OK(halay_step(optimizer, NULL));
  for (size_t i = 0; i < COUNT(names); i++)
    NEAR(weights_of(optimizer, names[i])[0], expected[i], 0);
}

TEST(a_batch_with_ready_gradients_can_only_end_in_a_step) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_param *param = halay_optimizer_find(optimizer, "w");
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  FAILS(halay_last_step_report(optimizer, &report), HALAY_ERROR_ORDER, "there has been no step");
  for (int step = 1; step <= 2; step++) {
    OK(halay_param_ready(param));
    FAILS(halay_param_ready(param), HALAY_ERROR_ORDER, "'w' is marked twice");
    FAILS(halay_param_set_has_grad(param, false), HALAY_ERROR_ORDER, "'w' has been marked ready");
    FAILS(halay_accumulate(optimizer), HALAY_ERROR_ORDER, "halay_accumulate: * marked ready");
    FAILS(halay_zero_grad(optimizer), HALAY_ERROR_ORDER, "marked ready");
    FAILS(halay_upload(optimizer, halay_param_grad(param), &step, 4), HALAY_ERROR_ORDER,
          "marked ready");
    FAILS(halay_discard_batch(optimizer), HALAY_ERROR_ORDER, "marked ready");
    FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_ORDER, "marked ready");
    OK(halay_step_async(optimizer, NULL));
    OK(halay_last_step_report(optimizer, &report));
    assert_int_equal(report.step, step);
  }
}

TEST(device_calls_check_their_arguments) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_context *other = NULL;
  float value = 0;
  FAILS(halay_upload(optimizer, NULL, &value, 4), HALAY_ERROR_ARGUMENT, "pointer is NULL");
  FAILS(halay_download(optimizer, NULL, &value, 4), HALAY_ERROR_ARGUMENT, "'host' is NULL");
  FAILS(halay_param_wait(NULL), HALAY_ERROR_ARGUMENT, "'param' is NULL");
  FAILS(halay_synchronize(NULL), HALAY_ERROR_ARGUMENT, "'optimizer' is NULL");
  FAILS(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "gpu"}, &other),
        HALAY_ERROR_ARGUMENT, "gpu*cpu, cuda, cuda:N, auto or deferred");
  FAILS(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda:-1"}, &other),
        HALAY_ERROR_ARGUMENT, "as in 'cuda:0'");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_batch_with_ready_gradients_can_only_end_in_a_step),
      cmocka_unit_test(device_calls_check_their_arguments),
      cmocka_unit_test(null_pointers_to_the_optimizer),
      cmocka_unit_test(null_pointers_to_tensors_logs_and_hooks),
      cmocka_unit_test(null_pointers_to_calls_that_return_a_value),
      cmocka_unit_test(unknown_names_list_the_known_ones),
      cmocka_unit_test(bad_tensors),
      cmocka_unit_test(bad_values),
      cmocka_unit_test(calls_out_of_order),
      cmocka_unit_test(option_structs_of_older_and_newer_releases),
      cmocka_unit_test(settings_come_from_the_environment_unless_given),
      cmocka_unit_test(presets_have_their_libraries_defaults),
      cmocka_unit_test(the_bert_preset_decays_gamma_but_does_not_adapt_it),
  };
  return run_job(tests, COUNT(tests));
}
