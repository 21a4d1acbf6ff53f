/* What a step does with missing, weighted, accumulated and clipped gradients, and with groups. */
#include "tests/support/model.h"
#include "tests/support/wrap.h"

/* The linker routes the library's allocations through these wrappers, which count them. */
static size_t allocations;
/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define COUNTED(type, name, parameters, arguments)                                                 \
  WRAP(type, name, parameters) {                                                                   \
    allocations++;                                                                                 \
    return __real_##name arguments;                                                                \
  }
COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(void *, realloc, (void *old, size_t size), (old, size))
COUNTED(int, posix_memalign, (void **memory, size_t unit, size_t size), (memory, unit, size))
/* NOLINTEND(bugprone-reserved-identifier) */

/* After one step of SGD at rate 1 from zero, the weights equal minus the applied gradient. */
static halay_optimizer *gradient_probe(int64_t length) {
  halay_optimizer *optimizer = one_tensor("sgd", length);
  OK(halay_optimizer_set(optimizer, "lr", 1));
  return optimizer;
}

TEST(clipping_follows_averaging) {
  halay_optimizer *optimizer = gradient_probe(2);
  OK(halay_optimizer_set(optimizer, "max_grad_norm", 1));
  /* On two ranks these are (6, 0) and (0, 8); the mean is always (3, 4). */
  grads_of(optimizer, "w")[0] = rank == 0 ? 3 * (float)ranks : 0;
  grads_of(optimizer, "w")[1] = rank == ranks - 1 ? 4 * (float)ranks : 0;
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_step(optimizer, &report));
  assert_true(report.applied);
  assert_int_equal(report.step, 1);
  NEAR(report.grad_norm, 5, 1e-6);
  NEAR(weights_of(optimizer, "w")[0], -0.6, 1e-6);
  NEAR(weights_of(optimizer, "w")[1], -0.8, 1e-6);
}

TEST(sample_weights_replace_the_rank_count_for_one_step) {
  halay_optimizer *optimizer = gradient_probe(1);
  float *weight = weights_of(optimizer, "w");
  /* A mean of 1 over 3 tokens on rank 0, and of 5 over 1 token on the others. */
  grads_of(optimizer, "w")[0] = rank == 0 ? 3 : 5;
  OK(halay_set_sample_weight(optimizer, rank == 0 ? 3 : 1));
  OK(halay_step(optimizer, NULL));
  double first = (3.0 + 5 * (ranks - 1)) / (3 + ranks - 1);
  NEAR(weight[0], -first, 1e-6);

  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_set_sample_weight(optimizer, 0));
  OK(halay_step(optimizer, &report));
  assert_false(report.applied);
  assert_int_equal(report.step, 1);

  grads_of(optimizer, "w")[0] = 1;
  OK(halay_step(optimizer, &report));
  NEAR(weight[0], -first - 1, 1e-6);
  assert_true(isnan(report.grad_norm));
}

static void poison_grads(halay_param *param) {
  float *grad = halay_param_grad(param);
  for (int64_t i = 0; i < halay_param_length(param); i++) grad[i] = NAN;
}

static void expect_zeros_from_rank_0(model_config config) {
  model missing = model_create(context, config);
  model zeroed = model_create(context, config);
  model_write_grads(&missing, 0, rank);
  model_write_grads(&zeroed, 0, rank);
  if (rank == 0) {
    OK(halay_param_set_has_grad(missing.params[7], false));
    poison_grads(missing.params[7]);
    memset(halay_param_grad(zeroed.params[7]), 0, (size_t)model_lengths[7] * sizeof(float));
  }
  OK(halay_step(missing.optimizer, NULL));
  OK(halay_step(zeroed.optimizer, NULL));
  assert_int_equal(model_digest(&missing), model_digest(&zeroed));
  model_destroy(&missing);
  model_destroy(&zeroed);
}

static void expect_untouched_while_unused(model_config config) {
  model net = model_create(context, config);
  model_train(&net, 0, 1);
  halay_param *unused = net.params[7];
  size_t bytes = (size_t)model_lengths[7] * sizeof(float);
  float *copies = zeros(3, bytes);
  float *m_before = copies + model_lengths[7];
  float *m_after = m_before + model_lengths[7];
  memcpy(copies, halay_param_data(unused), bytes);
  OK(halay_param_read_state(unused, "m", m_before, model_lengths[7]));

  OK(halay_param_set_has_grad(unused, false));
  model_write_grads(&net, 1, rank);
  poison_grads(unused);
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_step(net.optimizer, &report));
  OK(halay_param_read_state(unused, "m", m_after, model_lengths[7]));
  assert_memory_equal(halay_param_data(unused), copies, bytes);
  assert_memory_equal(m_after, m_before, bytes);
  assert_true(isfinite(report.grad_norm));
  assert_int_equal(halay_param_update_count(unused), 1);
  assert_int_equal(halay_param_update_count(net.params[0]), 2);
  assert_same_on_all_ranks(model_digest(&net));
  free(copies);
  model_destroy(&net);
}

TEST(a_missing_gradient_is_zero_and_an_unused_tensor_is_untouched) {
  halay_context *usual = context;
  halay_context *messages = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .transport = "messages"}, &messages));
  for (int variant = 0; variant < 8; variant++) {
    context = variant & 4 ? messages : usual;
    model_config config = {.optimizer = "lamb",
                           .max_grad_norm = 1,
                           .bucket_bytes = 30000,
                           .strategy = variant & 1 ? "replicated" : "sharded",
                           .memory = variant & 2 ? ALL_ADOPTED : ALL_OWNED};
    if (ranks > 1) expect_zeros_from_rank_0(config);
    expect_untouched_while_unused(config);
  }
  context = usual;
  OK(halay_shutdown(messages));
}

TEST(each_tensor_counts_its_own_updates) {
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  halay_param *late = NULL;
  OK(halay_optimizer_add(optimizer, "late", HALAY_F32, NULL, 0, &late));
  OK(halay_optimizer_commit(optimizer));
  for (int step = 0; step < 5; step++) {
    OK(halay_param_set_has_grad(late, step == 4));
    grads_of(optimizer, "w")[0] = grads_of(optimizer, "late")[0] = 2;
    OK(halay_step(optimizer, NULL));
  }
  /* Adam moves a weight by exactly the rate only if it corrects the bias as for a first update. */
  NEAR(weights_of(optimizer, "late")[0], -1e-3, 1e-9);

  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_param_set_has_grad(late, false));
  OK(halay_param_set_has_grad(halay_optimizer_find(optimizer, "w"), false));
  OK(halay_step(optimizer, &report));
  assert_false(report.applied);
}

TEST(two_optimizers_do_not_disturb_each_other) {
  const model_config configs[] = {{.optimizer = "adamw", .memory = SOME_ADOPTED},
                                  {.optimizer = "lamb", .memory = SOME_ADOPTED}};
  model first = model_create(context, configs[0]);
  model second = model_create(context, configs[1]);
  for (int step = 0; step < 3; step++) {
    model_write_grads(&first, step, rank);
    if (step != 1) model_train(&second, step / 2, step / 2 + 1);
    OK(halay_step(first.optimizer, NULL));
  }
  for (int i = 0; i < 2; i++) {
    model alone = model_create(context, configs[i]);
    model_train(&alone, 0, 3 - i);
    assert_int_equal(model_digest(&alone), model_digest(i == 0 ? &first : &second));
    model_destroy(&alone);
  }
  model_destroy(&first);
  model_destroy(&second);
}

static void expect_accumulation(bool reproducible, bool accumulates_last) {
  static const char *const names[] = {"always", "early", "late", "never"};
  halay_optimizer *optimizer = NULL;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .reproducible = reproducible};
  OK(halay_optimizer_create(context, "sgd", &options, &optimizer));
  OK(halay_optimizer_set(optimizer, "lr", 1));
  for (size_t i = 0; i < COUNT(names); i++)
    OK(halay_optimizer_add(optimizer, names[i], HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  /* The second round finds the first one's sums left in the accumulators. */
  for (int round = 1; round <= 2; round++) {
    for (int micro = 0; micro < 7; micro++) {
      const bool used[] = {true, micro<2, micro> 4, false};
      for (size_t i = 0; i < COUNT(names); i++) {
        OK(halay_param_set_has_grad(halay_optimizer_param(optimizer, i), used[i]));
        grads_of(optimizer, names[i])[0] = used[i] ? (float)(1 << micro) : NAN;
      }
      if (micro < 6 || accumulates_last) OK(halay_accumulate(optimizer));
    }
    OK(halay_step(optimizer, NULL));
    const double sums[] = {127, 3, 96, 0};
    for (size_t i = 0; i < COUNT(names); i++)
      NEAR(weights_of(optimizer, names[i])[0], -round * sums[i], 1e-4);
  }
  assert_int_equal(halay_param_update_count(halay_optimizer_find(optimizer, "never")), 0);
}

TEST(micro_batches_add_up) {
  for (int variant = 0; variant < 4; variant++) expect_accumulation(variant & 1, variant & 2);
}

TEST(zero_grad_keeps_micro_batches_and_discarding_forgets_them) {
  halay_optimizer *optimizer = gradient_probe(1);
  float *grad = grads_of(optimizer, "w");
  grad[0] = 100;
  OK(halay_accumulate(optimizer));
  OK(halay_set_sample_weight(optimizer, 100));
  OK(halay_discard_batch(optimizer));
  grad[0] = 10;
  for (int micro = 0; micro < 4; micro++) {
    if (micro > 0) OK(halay_accumulate(optimizer));
    OK(halay_zero_grad(optimizer));
    grad[0] += 1;
  }
  OK(halay_step(optimizer, NULL));
  NEAR(weights_of(optimizer, "w")[0], -4, 1e-6);
}

TEST(sgds_first_update_ignores_written_momentum) {
  halay_optimizer *optimizer = gradient_probe(1);
  OK(halay_optimizer_set(optimizer, "momentum", 0.9));
  OK(halay_param_write_state(halay_optimizer_find(optimizer, "w"), "m", (float[]){10}, 1));
  grads_of(optimizer, "w")[0] = 1;
  OK(halay_step(optimizer, NULL));
  NEAR(weights_of(optimizer, "w")[0], -1, 1e-6);
}

TEST(groups_and_patterns_choose_each_tensors_values) {
  static const char *const names[] = {"body/kernel:0", "body/bias:0", "head/kernel", "head/Bias"};
  const double expected[] = {1 - 0.5 * 1.1, 1 - 0.5, 1 - 0.25 * 1.2, 1 - 0.25 * 1.2};
  halay_optimizer *optimizer = NULL;
  halay_group *head = NULL;
  OK(halay_optimizer_create(context, "sgd", NULL, &optimizer));
  OK(halay_optimizer_set(optimizer, "lr", 0.5));
  OK(halay_optimizer_set(optimizer, "weight_decay", 0.1));
  OK(halay_optimizer_add_group(optimizer, &head));
  OK(halay_group_set(head, "lr", 0.25));
  OK(halay_group_set(head, "weight_decay", 0.2));
  for (size_t i = 0; i < COUNT(names); i++) {
    halay_param *param = NULL;
    OK(halay_optimizer_add(optimizer, names[i], HALAY_F32, NULL, 0, &param));
    if (i >= 2) OK(halay_param_set_group(param, head));
  }
  OK(halay_optimizer_commit(optimizer));
  OK(halay_optimizer_set_patterns(optimizer, "no_decay", (const char *[]){"bias$"}, 1));
  for (size_t i = 0; i < COUNT(names); i++)
    weights_of(optimizer, names[i])[0] = grads_of(optimizer, names[i])[0] = 1;
  OK(halay_step(optimizer, NULL));
  for (size_t i = 0; i < COUNT(names); i++)
    NEAR(weights_of(optimizer, names[i])[0], expected[i], 1e-6);
}

TEST(committing_again_keeps_state_and_addresses) {
  model_config config = {.optimizer = "lamb", .memory = SOME_ADOPTED};
  model grown = model_create(context, config);
  model plain = model_create(context, config);
  model_train(&grown, 0, 1);
  void *address = halay_param_data(grown.params[4]);
  OK(halay_optimizer_add_variable(grown.optimizer, "count", HALAY_I64, NULL, 0, NULL, NULL));
  OK(halay_optimizer_add(grown.optimizer, "extra", HALAY_F32, (int64_t[]){1LL << 38}, 1, NULL));
  FAILS(halay_optimizer_commit(grown.optimizer), HALAY_ERROR_RESOURCE, "the model needs");

  OK(halay_optimizer_roll_back(grown.optimizer));
  assert_int_equal(halay_optimizer_param_count(grown.optimizer), MODEL_TENSORS);
  model_train(&plain, 0, 1);
  assert_int_equal(model_digest(&grown), model_digest(&plain));
  OK(halay_optimizer_add(grown.optimizer, "extra", HALAY_F32, (int64_t[]){5000}, 1, NULL));
  FAILS(halay_step(grown.optimizer, NULL), HALAY_ERROR_ORDER,
        "'extra' needs halay_optimizer_commit");
  OK(halay_optimizer_commit(grown.optimizer));
  assert_ptr_equal(halay_param_data(grown.params[4]), address);
  grads_of(grown.optimizer, "extra")[4999] = 1;
  model_train(&grown, 1, 2);
  model_train(&plain, 1, 2);
  assert_int_equal(model_digest(&grown), model_digest(&plain));
  NEAR(weights_of(grown.optimizer, "extra")[4999], -0.01, 1e-6);
  model_destroy(&grown);
  model_destroy(&plain);
}

TEST(a_model_with_nothing_to_train_still_steps) {
  halay_optimizer *optimizer = NULL;
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_optimizer_create(context, "timm/lamb", NULL, &optimizer));
  OK(halay_optimizer_add_variable(optimizer, "count", HALAY_I64, NULL, 0, NULL, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_step(optimizer, &report));
  assert_false(report.applied);
  OK(halay_optimizer_add(optimizer, "empty", HALAY_F32, (int64_t[]){4, 0}, 2, NULL));
  OK(halay_optimizer_adopt(optimizer, "absent", HALAY_F32, (int64_t[]){0}, 1, NULL, NULL, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_accumulate(optimizer));
  OK(halay_step(optimizer, &report));
  NEAR(report.grad_norm, 0, 0);
}

TEST(a_step_allocates_nothing_and_state_is_sharded) {
  double parameters = 0;
  for (int i = 0; i < MODEL_TENSORS; i++) parameters += (double)model_lengths[i];
  for (int variant = 0; variant < 4; variant++) {
    halay_context *own = NULL;
    size_t at_start = allocations;
    OK(halay_init(
        &(halay_options){HALAY_OPTIONS_DEFAULTS, .transport = variant & 1 ? "messages" : "auto"},
        &own));
    model net = model_create(own, (model_config){.optimizer = "lamb",
                                                 .max_grad_norm = 1,
                                                 .strategy = variant & 2 ? "replicated" : "sharded",
                                                 .memory = ALL_ADOPTED});
    assert_true(allocations > at_start);
    model_train(&net, 0, 1);
    size_t before = allocations;
    OK(halay_param_set_has_grad(net.params[0], rank == 1));
    model_train(&net, 1, 2);
    assert_int_equal(allocations, before);

    halay_memory_report memory = {HALAY_MEMORY_REPORT_DEFAULTS};
    OK(halay_optimizer_memory(net.optimizer, &memory));
    NEAR((double)memory.state_bytes / parameters, variant & 2 ? 8 : 8.0 / ranks, 0.05);
    assert_in_range(memory.staging_bytes, ranks > 1, 64 << 20);
    model_destroy(&net);
    OK(halay_shutdown(own));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(clipping_follows_averaging),
      cmocka_unit_test(sample_weights_replace_the_rank_count_for_one_step),
      cmocka_unit_test(a_missing_gradient_is_zero_and_an_unused_tensor_is_untouched),
      cmocka_unit_test(each_tensor_counts_its_own_updates),
      cmocka_unit_test(two_optimizers_do_not_disturb_each_other),
      cmocka_unit_test(micro_batches_add_up),
      cmocka_unit_test(a_model_with_nothing_to_train_still_steps),
      cmocka_unit_test(sgds_first_update_ignores_written_momentum),
      cmocka_unit_test(zero_grad_keeps_micro_batches_and_discarding_forgets_them),
      cmocka_unit_test(groups_and_patterns_choose_each_tensors_values),
      cmocka_unit_test(committing_again_keeps_state_and_addresses),
      cmocka_unit_test(a_step_allocates_nothing_and_state_is_sharded),
  };
  return run_job(tests, COUNT(tests));
}
