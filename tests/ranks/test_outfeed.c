/* The outfeed's capacity, and its statistics. The argument is the device. */
#include "tests/support/model.h"

static float value_in(halay_outfeed *queue, size_t record, size_t index, const char *key) {
  halay_outfeed_entry entry = {HALAY_OUTFEED_ENTRY_DEFAULTS};
  OK(halay_outfeed_read(queue, record, index, &entry));
  assert_string_equal(entry.key, key);
  return entry.values[0];
}

static halay_outfeed *feed_from(halay_optimizer *optimizer, size_t capacity,
                                halay_outfeed_options options) {
  halay_outfeed *queue = NULL;
  options.size = sizeof options;
  OK(halay_outfeed_create(context, capacity, &queue));
  OK(halay_optimizer_add_outfeed(optimizer, queue, &options));
  return queue;
}

TEST(a_full_queue_fails_the_step_on_all_ranks_and_loses_nothing) {
  halay_optimizer *optimizer = one_tensor("sgd", 1000);
  halay_outfeed *queue = feed_from(optimizer, rank == 0 ? 9000 : 0, (halay_outfeed_options){0});
  size_t records = 0;
  for (int step = 0; step < 3; step++) {
    put_floats(optimizer, grads_of(optimizer, "w"), HALAY_F32, (float[]){(float)step}, 1);
    FAILS(halay_step(optimizer, NULL), step < 2 ? HALAY_OK : HALAY_ERROR_RESOURCE,
          step < 2 ? "" : "of its 9000 bytes, and has no room");
  }
  OK(halay_outfeed_dequeue(queue, &records));
  assert_int_equal(records, 2);
  NEAR(value_in(queue, 1, 0, "w_grad"), 1, 0);
  OK(halay_step(optimizer, NULL));
  OK(halay_outfeed_enqueue(queue, "lr", (float[]){0.5F}, 1));
  OK(halay_outfeed_dequeue(queue, &records));
  assert_int_equal(records, 2);
  NEAR(value_in(queue, 0, 0, "w_grad"), 2, 0);
  NEAR(value_in(queue, 1, 0, "lr"), 0.5, 0);
  OK(halay_optimizer_remove_outfeeds(optimizer));
  OK(halay_step(optimizer, NULL));
  OK(halay_outfeed_dequeue(queue, &records));
  assert_int_equal(records, 0);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(statistics_are_those_of_the_averaged_gradient_before_clipping) {
  enum { LENGTH = 10000 };
  static float values[LENGTH];
  for (int variant = 0; variant < 8; variant++) {
    halay_dtype dtype = variant & 1 ? HALAY_BF16 : HALAY_F32;
    bool is_lamb = variant & 2;
    halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS,
                                       .strategy = variant % 3 ? "auto" : "replicated"};
    halay_optimizer *optimizer =
        one_typed_tensor(is_lamb ? "lamb" : "adamw", dtype, LENGTH, &options);
    OK(halay_optimizer_set(optimizer, "max_grad_norm", variant & 4 ? 100 : 0));
    halay_outfeed *queue =
        rank == ranks - 1
            ? feed_from(optimizer, 0,
                        (halay_outfeed_options){.mode = "statistics", .every_steps = 2})
            : NULL;
    for (int i = 0; i < LENGTH; i++) values[i] = 3;
    put_floats(optimizer, weights_of(optimizer, "w"), dtype, values, LENGTH);
    for (int step = 0; step < 3; step++) {
      for (int i = 0; i < LENGTH; i++)
        values[i] = step == 2 && i % 2500 == 0 ? NAN : (float)(2 * rank + 2);
      put_floats(optimizer, grads_of(optimizer, "w"), dtype, values, LENGTH);
      halay_status status = halay_step(optimizer, NULL);
      /* A step with a NaN still enqueues its record. A GPU reports the error only in a later
       * call. */
      if (step == 2 && status == HALAY_OK) status = halay_optimizer_destroy(optimizer);
      assert_int_equal(status, step == 2 ? HALAY_ERROR_NOT_FINITE : HALAY_OK);
    }
    size_t records = 0;
    if (queue) {
      OK(halay_outfeed_dequeue(queue, &records));
      assert_int_equal(records, 2);
      NEAR(value_in(queue, 0, 0, "w_grad_norm"), 100 * (ranks + 1), 1e-2);
      NEAR(value_in(queue, 0, 1, "w_weight_norm"), 300, 1e-3);
      NEAR(value_in(queue, 0, 2, "w_trust_ratio"), is_lamb ? 3 : 1, 1e-3);
      NEAR(value_in(queue, 0, 3, "w_non_finite"), 0, 0);
      NEAR(value_in(queue, 1, 3, "w_non_finite"), 4, 0);
    }
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(an_outfeed_changes_no_number) {
  uint64_t digests[2];
  for (int is_on = 0; is_on < 2; is_on++) {
    model net = model_create(
        context, (model_config){.optimizer = "lamb", .types = MIXED_TYPES, .memory = SOME_ADOPTED});
    if (is_on) feed_from(net.optimizer, 0, (halay_outfeed_options){.mode = "statistics"});
    if (is_on) feed_from(net.optimizer, 0, (halay_outfeed_options){.mode = "after_compute"});
    model_train(&net, 0, 2);
    digests[is_on] = model_digest(&net);
    model_destroy(&net);
  }
  assert_int_equal(digests[0], digests[1]);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_full_queue_fails_the_step_on_all_ranks_and_loses_nothing),
      cmocka_unit_test(statistics_are_those_of_the_averaged_gradient_before_clipping),
      cmocka_unit_test(an_outfeed_changes_no_number),
  };
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
