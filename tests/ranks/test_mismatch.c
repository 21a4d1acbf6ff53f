/* The last rank differs from the others. All ranks must get an error that names the difference, and
 * the context must stay usable. Needs two ranks or more. */
#include "tests/support/model.h"

#include <stdio.h>

static bool is_differing_rank(void) { return rank == ranks - 1; }

/* Returns the pattern "rank 0 has USUAL, but rank N has ODD". */
static const char *difference(const char *usual, const char *odd) {
  static char text[256];
  snprintf(text, sizeof text, "rank 0 has %s*but rank %d has %s", usual, ranks - 1, odd);
  return text;
}

typedef struct variation {
  const char *optimizer, *strategy, *name, *no_decay;
  int64_t columns;
  double eps;
  bool adds_another;
  const char *usual, *odd;
} variation;

static void expect_commit_to_name(const variation *change) {
  const variation *mine = is_differing_rank() ? change : &(variation){0};
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(
      context, mine->optimizer ? mine->optimizer : "adamw",
      &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .strategy = mine->strategy},
      &optimizer));
  /* The ranks compare their descriptions in pieces, and this many tensors fill many pieces. */
  for (int i = 0; i < 500; i++) {
    char name[32];
    snprintf(name, sizeof name, "same%d", i);
    OK(halay_optimizer_add(optimizer, name, HALAY_F32, NULL, 0, NULL));
  }
  OK(halay_optimizer_add(optimizer, mine->name ? mine->name : "fc", HALAY_F32,
                         (int64_t[]){3, mine->columns ? mine->columns : 4}, 2, NULL));
  if (mine->adds_another) OK(halay_optimizer_add(optimizer, "more", HALAY_F32, NULL, 0, NULL));
  if (mine->eps > 0) OK(halay_optimizer_set(optimizer, "eps", mine->eps));
  if (mine->no_decay) OK(halay_optimizer_set_patterns(optimizer, "no_decay", &mine->no_decay, 1));
  FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_MISMATCH,
        difference(change->usual, change->odd));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(commit_names_the_first_difference) {
  const variation changes[] = {
      {.optimizer = "lamb", .usual = "the optimizer AdamW", .odd = "the optimizer LAMB"},
      {.strategy = "replicated", .usual = "the strategy auto", .odd = "the strategy replicated"},
      {.name = "fx", .eps = 1, .usual = "tensor 'fc'", .odd = "tensor 'fx'"},
      {.columns = 5,
       .usual = "tensor 'fc' as float32 [3, 4]",
       .odd = "tensor 'fc' as float32 [3, 5]"},
      {.adds_another = true, .usual = "no further tensor", .odd = "tensor 'more'"},
      {.eps = 1e-6, .usual = "eps = 1e-08", .odd = "eps = 1e-06"},
      {.no_decay = "fc", .usual = "tensor 'fc' in group 0", .odd = "tensor 'fc'*matching no_decay"},
  };
  for (size_t i = 0; i < COUNT(changes); i++) expect_commit_to_name(&changes[i]);
}

TEST(a_step_with_another_rate_fails_and_can_be_retried) {
  model net = model_create(context, (model_config){.optimizer = "lamb"});
  model plain = model_create(context, (model_config){.optimizer = "lamb"});
  model_write_grads(&net, 0, rank);
  OK(halay_accumulate(net.optimizer));
  if (is_differing_rank()) OK(halay_optimizer_set(net.optimizer, "lr", nextafter(0.01, 1)));
  FAILS(halay_step(net.optimizer, NULL), HALAY_ERROR_MISMATCH,
        difference("lr = 0.01 ", "lr = 0.010000000000000002"));
  OK(halay_optimizer_set(net.optimizer, "lr", 0.01));
  OK(halay_step(net.optimizer, NULL));
  model_train(&plain, 0, 1);
  assert_int_equal(model_digest(&net), model_digest(&plain));
  model_destroy(&net);
  model_destroy(&plain);
}

TEST(different_initial_weights_are_caught_before_the_first_update) {
  halay_optimizer *optimizer = one_tensor("adamw", 10000);
  float *weights = weights_of(optimizer, "w");
  weights[9999] = is_differing_rank() ? 2 : 1;
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH,
        difference("weights of 'w'", "weights of 'w'*halay_optimizer_broadcast"));
  NEAR(weights[9999], is_differing_rank() ? 2 : 1, 0);
  assert_int_equal(halay_param_update_count(halay_optimizer_find(optimizer, "w")), 0);
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_step(optimizer, NULL));
}

/* A checksum that is linear in the position would miss most of these. */
TEST(tensors_filled_with_different_constants_are_told_apart) {
  for (int64_t length = 1 << 10; length <= 1 << 18; length *= 4) {
    halay_optimizer *optimizer = one_tensor("sgd", length);
    for (int64_t i = 0; i < length; i++)
      weights_of(optimizer, "w")[i] = is_differing_rank() ? 1 : 0;
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "weights of 'w'");
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(ranks_with_equal_weights_may_mark_different_tensors) {
  halay_optimizer *optimizer = one_tensor("sgd", 3);
  OK(halay_step(optimizer, NULL));
  weights_of(optimizer, "w")[1] = 5;
  if (is_differing_rank()) OK(halay_param_mark_written(halay_optimizer_find(optimizer, "w")));
  OK(halay_step(optimizer, NULL));
  NEAR(weights_of(optimizer, "w")[1], 5, 0);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(what_one_rank_writes_later_is_caught_too) {
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  halay_param *param = halay_optimizer_find(optimizer, "w");
  const char *const differences[][2] = {{"weights of 'w'", "weights of 'w'"},
                                        {"unwritten state 'v' of 'w'", "written state 'v' of 'w'"},
                                        {"3 update(s) of 'w'", "7 update(s) of 'w'"}};
  for (size_t i = 0; i < COUNT(differences); i++) {
    OK(halay_step(optimizer, NULL));
    if (is_differing_rank() && i == 0) {
      weights_of(optimizer, "w")[0] = 1;
      OK(halay_param_mark_written(param));
    }
    if (is_differing_rank() && i == 1) OK(halay_param_write_state(param, "v", (float[]){1}, 1));
    if (is_differing_rank() && i == 2) OK(halay_param_set_update_count(param, 7));
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH,
          difference(differences[i][0], differences[i][1]));
    OK(halay_optimizer_broadcast(optimizer, 0));
  }
}

TEST(different_calls_and_arguments_are_named) {
  halay_optimizer *first = one_tensor("adamw", 1);
  halay_optimizer *second = one_tensor("adamw", 1);
  float value = 0;
  FAILS(is_differing_rank() ? halay_optimizer_broadcast(first, 0) : halay_step(first, NULL),
        HALAY_ERROR_MISMATCH,
        "rank 0 is in halay_step while rank * is in halay_optimizer_broadcast");
  FAILS(halay_step(is_differing_rank() ? second : first, NULL), HALAY_ERROR_MISMATCH,
        "means optimizer");
  FAILS(halay_optimizer_broadcast(first, is_differing_rank()), HALAY_ERROR_MISMATCH,
        difference("root 0", "root 1"));
  FAILS(halay_param_read_state(halay_optimizer_find(first, "w"), is_differing_rank() ? "v" : "m",
                               &value, 1),
        HALAY_ERROR_MISMATCH, difference("a request for state 'm'", "a request for state 'v'"));
  if (is_differing_rank()) OK(halay_set_sample_weight(first, 1));
  FAILS(halay_step(first, NULL), HALAY_ERROR_MISMATCH, "gave a sample weight, but rank 0 did not");
  OK(halay_step(second, NULL));
}

TEST(one_ranks_bad_argument_reaches_all) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  char expected[64];
  snprintf(expected, sizeof expected, "on rank %d: the root is 99", ranks - 1);
  FAILS(halay_optimizer_broadcast(optimizer, is_differing_rank() ? 99 : 0), HALAY_ERROR_ARGUMENT,
        expected);
  OK(halay_step(optimizer, NULL));

  halay_context *other = NULL;
  halay_options options = {HALAY_OPTIONS_DEFAULTS, .threads = is_differing_rank() ? -1 : 1};
  FAILS(halay_init(&options, &other), HALAY_ERROR_ARGUMENT, "on rank *threads is '-1'");
  options = (halay_options){.size = is_differing_rank() ? 0 : sizeof options};
  FAILS(halay_init(&options, &other), HALAY_ERROR_ARGUMENT, "on rank *size is 0");
  options = (halay_options){HALAY_OPTIONS_DEFAULTS,
                            .transport = is_differing_rank() ? "messages" : "auto"};
  FAILS(halay_init(&options, &other), HALAY_ERROR_MISMATCH,
        difference("transport 'auto'", "transport 'messages'"));
}

TEST(a_metric_that_only_rank_0_logs_is_named) {
  halay_logs *logs = NULL;
  OK(halay_logs_create(&logs));
  OK(halay_logs_set(logs, "loss", 1));
  if (rank == 0) OK(halay_logs_set(logs, "val_loss", 1));
  FAILS(halay_logs_average(context, logs), HALAY_ERROR_MISMATCH,
        "rank 0 has metric 'val_loss', but rank 1 has nothing more");
  halay_logs_destroy(logs);
}

TEST(a_rank_that_shuts_down_is_noticed_at_once) {
  halay_context *own = NULL;
  halay_optimizer *optimizer = NULL;
  OK(halay_init(NULL, &own));
  OK(halay_optimizer_create(own, "sgd", NULL, &optimizer));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  if (!is_differing_rank()) {
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "is in halay_shutdown");
    FAILS(halay_optimizer_destroy(optimizer), HALAY_ERROR_MISMATCH, "is in halay_shutdown");
  }
  OK(halay_shutdown(own));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(commit_names_the_first_difference),
      cmocka_unit_test(a_step_with_another_rate_fails_and_can_be_retried),
      cmocka_unit_test(different_initial_weights_are_caught_before_the_first_update),
      cmocka_unit_test(tensors_filled_with_different_constants_are_told_apart),
      cmocka_unit_test(ranks_with_equal_weights_may_mark_different_tensors),
      cmocka_unit_test(what_one_rank_writes_later_is_caught_too),
      cmocka_unit_test(different_calls_and_arguments_are_named),
      cmocka_unit_test(one_ranks_bad_argument_reaches_all),
      cmocka_unit_test(a_metric_that_only_rank_0_logs_is_named),
      cmocka_unit_test(a_rank_that_shuts_down_is_noticed_at_once),
  };
  return run_job(tests, COUNT(tests));
}
