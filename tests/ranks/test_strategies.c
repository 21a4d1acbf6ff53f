/* The strategies on several hosts, which TEST_HOSTS describes. The argument is the device. */
#include "runtime/optimizer.h"
#include "tests/support/model.h"
#include "tests/support/noise.h"
#include "tests/support/tensors.h"
#include "tests/support/wrap.h"

#include <stdio.h>

static const char *const strategies[] = {"sharded", "hybrid", "replicated"};

static void train_with_marks(const model *net, uint64_t seed) {
  for (int step = 0; step < 3; step++) {
    model_write_grads(net, step, rank);
    if (step == 1) OK(halay_accumulate(net->optimizer));
    OK(halay_param_set_has_grad(net->params[7], step != 2));
    /* Ranks may mark different tensors, and in any order. */
    for (int i = 0; i < MODEL_TENSORS && seed != 0; i++)
      if (!one_in(&seed, 16)) OK(halay_param_ready(net->params[(i + rank) % MODEL_TENSORS]));
    OK(halay_step(net->optimizer, NULL));
  }
}

static uint64_t digest_after_training(model_config config, uint64_t marking_seed) {
  model net = model_create(context, config);
  train_with_marks(&net, marking_seed);
  uint64_t digest = model_digest(&net);
  assert_same_on_all_ranks(digest);
  model_destroy(&net);
  return digest;
}

TEST(the_strategy_and_the_overlap_change_no_bit) {
  static const char *const names[] = {"lamb", "adamw", "sgd"};
  for (uint64_t trial = 0; trial < (job_has_gpu() ? 2 : 18); trial++) {
    uint64_t seed = trial << 8 | (uint64_t)ranks;
    model_config config = {.optimizer = names[trial % COUNT(names)], .strategy = "sharded"};
    config.max_grad_norm = (double)(trial % 2);
    config.types = one_in(&seed, 2) ? MIXED_TYPES : ALL_FLOAT32;
    /* NCCL's allreduce and its reduce-scatter sum in different orders. */
    config.reproducible = job_has_gpu() || one_in(&seed, 3);
    uint64_t expected = digest_after_training(config, 0);
    config.strategy = trial % 4 == 3 ? "replicated" : "hybrid";
    config.memory = (memory_kind)noise_below(&seed, 3);
    config.bucket_bytes = one_in(&seed, 2) ? 0 : 400000;
    assert_int_equal(digest_after_training(config, trial * (uint64_t)(rank + 1)), expected);
  }
}

TEST(compressed_sums_are_the_same_on_every_host_with_or_without_overlap) {
  for (int variant = 0; variant < (job_has_gpu() ? 2 : 4); variant++) {
    model_config config = {.optimizer = "sgd",
                           .max_grad_norm = 1,
                           .strategy = variant & 2 ? "replicated" : "hybrid",
                           .compression = variant & 1 ? HALAY_COMPRESS_F16 : HALAY_COMPRESS_BF16};
    assert_int_equal(digest_after_training(config, 1), digest_after_training(config, 0));
  }
}

static halay_checkpoints *open_in(const model *net, const char *folder) {
  halay_checkpoints *checkpoints = NULL;
  OK(halay_checkpoints_open(net->optimizer, folder, NULL, &checkpoints));
  return checkpoints;
}

TEST(a_checkpoint_passes_from_each_strategy_to_the_next) {
  char folder[64];
  scratch_make(folder);
  uint64_t saved = 0;
  for (int i = 0; i <= (int)COUNT(strategies); i++) {
    model net = model_create(context, (model_config){.optimizer = "adamw",
                                                     .strategy = strategies[i % COUNT(strategies)],
                                                     .types = MIXED_TYPES});
    halay_checkpoints *checkpoints = open_in(&net, folder);
    if (i > 0) {
      OK(halay_checkpoints_load(checkpoints, NULL, NULL));
      assert_int_equal(model_digest(&net), saved);
    }
    model_train(&net, i, i + 1);
    saved = model_digest(&net);
    OK(halay_checkpoints_save(checkpoints));
    model_destroy(&net);
  }
  scratch_remove(folder);
}

TEST(hosts_whose_state_has_drifted_apart_are_named_and_a_broadcast_repairs_them) {
  enum { LENGTH = 40000 };
  static float values[LENGTH];
  halay_optimizer *optimizer = one_tensor("sgd", LENGTH);
  OK(halay_optimizer_set(optimizer, "momentum", 1));
  OK(halay_step(optimizer, NULL));
  const section *part = section_at(optimizer, 0);
  bool is_first_host = context->topology->hosts[rank] == 0;
  for (size_t i = 0; i < LENGTH; i++) values[i] = is_first_host;
  size_t bytes = part->state_bytes < sizeof values ? part->state_bytes : sizeof values;
  OK(halay_upload(optimizer, part->state[SLOT_M], values, bytes));
  for (int step = 1; step < 16; step++) OK(halay_step(optimizer, NULL));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "rank 0 has weights of 'w'*but rank");
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_param_read_state(halay_optimizer_find(optimizer, "w"), "m", values, LENGTH));
  for (size_t i = 0; i < LENGTH; i++) NEAR(values[i], 1, 0);
  for (int step = 0; step < 17; step++) OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

/* ---- The choice of a strategy. */

static double memory_limit;
static char last_message[256];

WRAP(double, machine_memory_bytes, (void)) {
  return memory_limit > 0 ? memory_limit : __real_machine_memory_bytes();
}

static void keep_message(void *user, halay_log_level level, const char *message) {
  (void)user;
  (void)level;
  snprintf(last_message, sizeof last_message, "%s", message);
}

/* The last rank has room for this many times the state that "hybrid" adds to "sharded". */
static void expect_choice(double room, const char *expected, const char *reason) {
  enum { LENGTH = 1 << 19 };
  halay_context *shared = context;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = job_has_gpu() ? "cuda" : "cpu",
                                 .log = keep_message},
                &context));
  const comm_topology *topology = context->topology;
  shard_range held = holders_for(STRATEGY_HYBRID, topology, topology->rank).held;
  double sharded = 8.0 * LENGTH * (topology->shares[rank + 1] - topology->shares[rank]);
  double hybrid = 8.0 * LENGTH * (topology->shares[held.end] - topology->shares[held.first]);
  double bytes = 8.0 * LENGTH + sharded + room * (hybrid - sharded);
  if (rank == ranks - 1) memory_limit = bytes * topology->local_size;
  if (rank == ranks - 1 && context->gpu) context->gpu->device->memory_bytes = (size_t)bytes;
  halay_optimizer *optimizer = one_tensor("adamw", LENGTH);
  assert_string_equal(halay_optimizer_strategy(optimizer), expected);
  if (rank == 0) assert_non_null(strstr(last_message, reason));
  memory_limit = 0;
  OK(halay_shutdown(context));
  context = shared;
}

TEST(hosts_get_hybrid_unless_a_rank_lacks_the_memory) {
  char reason[64];
  snprintf(reason, sizeof reason, "sharded, since rank %d has too little memory", ranks - 1);
  expect_choice(4.1, "hybrid", "optimizer 1 uses the strategy hybrid");
  expect_choice(3.9, "sharded", reason);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_strategy_and_the_overlap_change_no_bit),
      cmocka_unit_test(compressed_sums_are_the_same_on_every_host_with_or_without_overlap),
      cmocka_unit_test(a_checkpoint_passes_from_each_strategy_to_the_next),
      cmocka_unit_test(hosts_whose_state_has_drifted_apart_are_named_and_a_broadcast_repairs_them),
      cmocka_unit_test(hosts_get_hybrid_unless_a_rank_lacks_the_memory),
  };
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
