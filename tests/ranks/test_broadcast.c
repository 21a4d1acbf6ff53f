/* halay_optimizer_broadcast, and reading and writing optimizer state as whole tensors. */
#include "tests/support/model.h"
#include "tests/support/noise.h"

static void scramble_weights(const model *net) {
  for (int i = 0; i < MODEL_TENSORS; i++)
    noise_fill(halay_param_data(net->params[i]), (size_t)model_lengths[i], grad_seed(99, rank, i));
}

TEST(weights_variables_and_hyperparameters_come_from_any_root) {
  for (int root = 0; root < ranks; root++) {
    model net = model_create(context, (model_config){.optimizer = "adamw", .memory = SOME_ADOPTED});
    int64_t batches_seen = 1000 + rank;
    OK(halay_optimizer_add_variable(net.optimizer, "seen", HALAY_I64, NULL, 0, &batches_seen,
                                    NULL));
    OK(halay_optimizer_add_variable(net.optimizer, "mean", HALAY_F32, (int64_t[]){3}, 1, NULL,
                                    NULL));
    OK(halay_optimizer_commit(net.optimizer));
    uint64_t expected = model_digest(&net);
    if (rank != root) scramble_weights(&net);
    float *mean = weights_of(net.optimizer, "mean");
    mean[2] = (float)rank;
    OK(halay_optimizer_set(net.optimizer, "lr", rank));

    OK(halay_optimizer_broadcast(net.optimizer, root));
    double lr = -1;
    OK(halay_optimizer_get(net.optimizer, "lr", &lr));
    assert_int_equal(model_digest(&net), expected);
    assert_int_equal(batches_seen, 1000 + root);
    NEAR(mean[2], root, 0);
    NEAR(lr, root, 0);

    mean[2] = (float)rank + 0.5F;
    model_train(&net, 0, 1);
    NEAR(mean[2], rank + 0.5, 0);
    model_destroy(&net);
  }
}

TEST(broadcasting_before_the_first_step_changes_and_counts_nothing) {
  for (int replicated = 0; replicated < 2; replicated++) {
    model_config config = {.optimizer = "adamw", .strategy = replicated ? "replicated" : "sharded"};
    model broadcast = model_create(context, config);
    model plain = model_create(context, config);
    OK(halay_optimizer_broadcast(broadcast.optimizer, ranks - 1));
    assert_int_equal(model_digest(&broadcast), model_digest(&plain));
    assert_int_equal(halay_param_update_count(broadcast.params[0]), 0);
    halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
    OK(halay_step(broadcast.optimizer, &report));
    assert_int_equal(report.step, 1);
    model_destroy(&broadcast);
    model_destroy(&plain);
  }
}

static void load(const model *from, const model *to, bool writes) {
  for (int i = 0; i < MODEL_TENSORS; i++) {
    size_t bytes = (size_t)model_lengths[i] * sizeof(float);
    float *values = zeros(bytes, 1);
    for (int slot = 0; slot < 2; slot++) {
      OK(halay_param_read_state(from->params[i], slot ? "v" : "m", values, model_lengths[i]));
      if (writes)
        OK(halay_param_write_state(to->params[i], slot ? "v" : "m", values, model_lengths[i]));
    }
    free(values);
    if (!writes) continue;
    memcpy(halay_param_data(to->params[i]), halay_param_data(from->params[i]), bytes);
    OK(halay_param_set_update_count(to->params[i], halay_param_update_count(from->params[i])));
  }
}

TEST(a_run_resumes_from_state_that_one_rank_or_all_have_loaded) {
  for (int variant = 0; variant < 4; variant++) {
    bool all_load = variant & 2;
    model original =
        model_create(context, (model_config){.optimizer = "lamb", .bucket_bytes = 100000});
    model resumed =
        model_create(context, (model_config){.optimizer = "lamb",
                                             .strategy = variant & 1 ? "replicated" : "sharded"});
    model_train(&original, 0, 2);
    load(&original, &resumed, all_load || rank == ranks - 1);
    if (!all_load) OK(halay_optimizer_broadcast(resumed.optimizer, ranks - 1));
    model_train(&original, 2, 3);
    model_train(&resumed, 2, 3);
    assert_int_equal(model_digest(&resumed), model_digest(&original));
    model_destroy(&original);
    model_destroy(&resumed);
  }
}

TEST(a_broadcast_in_mid_run_keeps_the_roots_state) {
  for (int replicated = 0; replicated < 2; replicated++) {
    model net =
        model_create(context, (model_config){.optimizer = "lamb",
                                             .strategy = replicated ? "replicated" : "sharded"});
    model_train(&net, 0, 1);
    uint64_t expected = model_digest(&net);
    if (rank != 0) {
      scramble_weights(&net);
      OK(halay_param_write_state(net.params[3], "m", (float[]){42}, 1));
      OK(halay_param_set_update_count(net.params[3], 42));
    }
    OK(halay_optimizer_broadcast(net.optimizer, 0));
    assert_int_equal(model_digest(&net), expected);
    model_destroy(&net);
  }
}

TEST(a_broadcast_restores_replicated_state_that_has_diverged) {
  model net = model_create(context, (model_config){.optimizer = "sgd", .strategy = "replicated"});
  model_train(&net, 0, 1);
  /* The weights change on each rank without halay_param_mark_written, and SGD's weight decay
   * carries the difference into the momentum. */
  scramble_weights(&net);
  model_train(&net, 1, 2);
  OK(halay_optimizer_broadcast(net.optimizer, ranks - 1));
  assert_same_on_all_ranks(model_digest(&net));
  model_destroy(&net);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(weights_variables_and_hyperparameters_come_from_any_root),
      cmocka_unit_test(broadcasting_before_the_first_step_changes_and_counts_nothing),
      cmocka_unit_test(a_run_resumes_from_state_that_one_rank_or_all_have_loaded),
      cmocka_unit_test(a_broadcast_in_mid_run_keeps_the_roots_state),
      cmocka_unit_test(a_broadcast_restores_replicated_state_that_has_diverged),
  };
  return run_job(tests, COUNT(tests));
}
