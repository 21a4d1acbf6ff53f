/* Which work crosses the network, and what it may overlap, on hosts of several GPUs. */
#include "tests/gpu/layers.h"

/* A host whose ranks do not divide the job's sends its new weights as broadcasts. */
static const char *weights_call(void) {
  return ranks % halay_local_size(context) == 0 ? "ncclAllGather" : "ncclBroadcast";
}

TEST(all_traffic_between_hosts_overlaps_the_backward_pass) {
  for (int variant = 0; variant < 4; variant++) {
    halay_optimizer *optimizer = layers_create(variant & 1 ? "lamb" : "adamw",
                                               (halay_optimizer_options){0}, LAYERS, variant & 2);
    assert_string_equal(halay_optimizer_strategy(optimizer), "hybrid");
    trace_start();
    size_t before = counters.calls_across_hosts;
    layers_backward(optimizer, NULL, 0);
    assert_int_equal(counters.calls_across_hosts - before, LAYERS);
    OK(halay_step(optimizer, NULL));
    trace_mark("next", NULL);
    assert_int_equal(counters.calls_across_hosts - before, LAYERS);
    for (int bucket = 0; bucket < LAYERS; bucket++) {
      for (int layer = 0; layer < LAYERS; layer++) {
        assert_int_equal(trace_waits_for("ncclAllReduce", bucket, "backward", layer),
                         layer <= bucket);
        assert_false(trace_waits_for("backward", layer, "ncclAllReduce", bucket));
      }
      assert_true(trace_waits_for("kernel", 0, "ncclAllReduce", bucket));
    }
    /* A plain step leaves no weights on their way. */
    int calls = trace_count(weights_call());
    assert_int_equal(calls > 0, halay_local_size(context) > 1);
    if (calls > 0) assert_true(trace_waits_for("next", 0, weights_call(), calls - 1));
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(full_sharding_sends_new_weights_between_hosts) {
  halay_optimizer *optimizer =
      layers_create("adamw", (halay_optimizer_options){.strategy = "sharded"}, LAYERS, 0);
  layers_backward(optimizer, NULL, 0);
  size_t before = counters.calls_across_hosts;
  OK(halay_step(optimizer, NULL));
  assert_true(counters.calls_across_hosts > before);
  OK(halay_optimizer_destroy(optimizer));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(all_traffic_between_hosts_overlaps_the_backward_pass),
      cmocka_unit_test(full_sharding_sends_new_weights_between_hosts),
  };
  return run_job_on("cuda", tests, COUNT(tests));
}
