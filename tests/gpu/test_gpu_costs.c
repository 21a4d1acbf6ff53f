/* What a step launches, moves, allocates and waits for, as the doubles count it. */
#include "tests/gpu/layers.h"
#include "tests/support/device_memory.h"

static double_counters count_step(halay_optimizer *optimizer) {
  double_counters before = counters;
  trace_start();
  OK(halay_step(optimizer, NULL));
  assert_int_equal(counters.host_waits, before.host_waits);
  OK(halay_synchronize(optimizer));
  /* This shows that waits are counted. With several ranks, the GPU's work may have run already,
   * because a peer was waiting for it. */
  if (ranks == 1) assert_true(counters.host_waits > before.host_waits);
  assert_int_equal(counters.allocations, before.allocations);
  return (double_counters){.launches = counters.launches - before.launches,
                           .bytes = counters.bytes - before.bytes,
                           .wide_bytes = counters.wide_bytes - before.wide_bytes};
}

TEST(launches_and_bytes_are_fixed_and_the_host_never_waits) {
  static const struct {
    const char *name;
    double clip;
    size_t launches, bytes_each;
  } costs[] = {{"adamw", 0, 1, 28},
               {"adamw", 1, 3, 32},
               {"lamb", 0, 3, 40},
               {"lamb", 1, 5, 44},
               {"sgd", 0, 1, 12}};
  for (size_t i = 0; i < COUNT(costs); i++)
    for (int variant = 0; variant < 4; variant++) {
      int layers = variant & 1 ? 9 : 1;
      bool is_replicated = variant & 2;
      halay_optimizer_options options = {.strategy = is_replicated ? "replicated" : "sharded"};
      halay_optimizer *optimizer = layers_create(costs[i].name, options, layers, costs[i].clip);
      double_counters step = count_step(optimizer);
      assert_int_equal(step.launches, costs[i].launches);
      assert_int_equal(step.bytes * (size_t)(is_replicated ? 1 : ranks),
                       costs[i].bytes_each * (size_t)layers * LAYER_LENGTH);
      assert_int_equal(step.wide_bytes, step.bytes);
      OK(halay_optimizer_destroy(optimizer));
    }
}

TEST(no_step_waits_to_learn_if_the_one_before_was_finite) {
  for (int clip = 0; clip < 2; clip++) {
    halay_optimizer *optimizer = layers_create("adamw", (halay_optimizer_options){0}, 1, clip);
    halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
    count_step(optimizer);
    size_t before = counters.host_waits;
    for (int step = 0; step < 7; step++) OK(halay_step(optimizer, clip ? NULL : &report));
    assert_int_equal(counters.host_waits, before);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(later_commits_and_ragged_tensors_add_no_launch) {
  halay_optimizer *optimizer = one_tensor("adamw", 5);
  for (int64_t i = 0; i < 300; i++) {
    const char name[] = {(char)('a' + i / 26), (char)('a' + i % 26), '\0'};
    OK(halay_optimizer_add(optimizer, name, HALAY_F32, &i, 1, NULL));
    if (i % 100 == 99) OK(halay_optimizer_commit(optimizer));
  }
  OK(halay_step(optimizer, NULL));
  OK(halay_synchronize(optimizer));
  assert_int_equal(count_step(optimizer).launches, 1);
  size_t before = counters.launches;
  OK(halay_zero_grad(optimizer));
  assert_int_equal(counters.launches, before + 1);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(each_later_commit_creates_equally_many_events) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  size_t created[2];
  for (int i = 0; i < 2; i++) {
    counters.events_created = 0;
    OK(halay_optimizer_add(optimizer, i ? "b" : "a", HALAY_F32, (int64_t[]){1}, 1, NULL));
    OK(halay_optimizer_commit(optimizer));
    created[i] = counters.events_created;
  }
  assert_int_equal(created[1], created[0]);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(each_strategy_uses_its_own_collectives) {
  static const char *const names[] = {"ncclAllReduce", "ncclReduceScatter", "ncclSend",
                                      "ncclAllGather"};
  /* New weights are allgathered in one group, but replicated sums one bucket at a time. */
  static const int calls[][COUNT(names)] = {
      {0, LAYERS, 0, 1}, {LAYERS, 0, 0, 0}, {0, 0, LAYERS, 1}, {0, 0, LAYERS, LAYERS}};
  for (int variant = 0; variant < 4; variant++) {
    halay_optimizer_options options = {.strategy = variant & 1 ? "replicated" : "sharded",
                                       .reproducible = variant & 2};
    halay_optimizer *optimizer = layers_create("adamw", options, LAYERS, 0);
    count_step(optimizer);
    for (size_t i = 0; i < COUNT(names); i++)
      assert_int_equal(trace_count(names[i]), (ranks > 1) * calls[variant][i]);
    OK(halay_optimizer_broadcast(optimizer, 0));
    assert_int_equal(trace_count("ncclBroadcast") > 0, ranks > 1);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(a_frozen_bucket_is_not_communicated) {
  halay_optimizer *optimizer = layers_create("adamw", (halay_optimizer_options){0}, LAYERS, 0);
  OK(halay_param_set_has_grad(halay_optimizer_find(optimizer, "w1"), false));
  count_step(optimizer);
  assert_int_equal(trace_count("ncclReduceScatter"), (ranks > 1) * (LAYERS - 1));
  trace_start();
  OK(halay_step_async(optimizer, NULL));
  assert_int_equal(trace_count("ncclAllGather"), (ranks > 1) * (LAYERS - 1));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(small_named_allreduces_fuse_into_one_call) {
  enum { TENSORS = 200 };
  float *values = device_floats(context, TENSORS);
  halay_op ops[TENSORS];
  for (int i = 0; i < TENSORS; i++)
    ops[i] = (halay_op){HALAY_OP_DEFAULTS, .name = "many", .output = values + i, .on_gpu = true};
  trace_start();
  OK(halay_run(context, ops, TENSORS));
  assert_int_equal(trace_count("ncclAllReduce"), ranks > 1);
  /* Two kernels pack and two unpack. A single rank also has one that copies and one that
   * reduces. */
  assert_int_equal(trace_count("kernel"), ranks > 1 ? 4 : 6);
  device_free(context, values);
}

TEST(an_odd_length_does_not_unalign_the_rest_of_a_fused_batch) {
  enum { LONG = 1 << 16 };
  float *values = device_floats(context, LONG + 4);
  halay_op ops[] = {{HALAY_OP_DEFAULTS, .name = "odd", .output = values, .on_gpu = true},
                    {HALAY_OP_DEFAULTS, .output = values + 4, .shape = (int64_t[]){LONG}, .ndim = 1,
                     .on_gpu = true}};
  assert_int_equal(cudaDeviceSynchronize(), cudaSuccess);
  double_counters before = counters;
  OK(halay_run(context, ops, COUNT(ops)));
  assert_int_equal(cudaDeviceSynchronize(), cudaSuccess);
  size_t bytes = counters.bytes - before.bytes;
  assert_true(bytes > LONG);
  if (ranks > 1) assert_true(bytes - (counters.wide_bytes - before.wide_bytes) < 100);
  device_free(context, values);
}

/* After init, a framework's caching allocator may hold all the memory, and cudaMalloc may wait for
 * the GPU. */
TEST(after_init_no_operation_allocates_or_waits_for_the_gpu) {
  halay_context *own = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda", .transport = "nccl"},
                &own));
  float *values = device_floats(own, 12);
  halay_op op = {HALAY_OP_DEFAULTS, .name = "x",    .shape = (int64_t[]){12},
                 .ndim = 1,         .on_gpu = true, .input = values};
  size_t handles = counters.live_handles;
  double_counters before = counters;
  for (op.kind = HALAY_ALLREDUCE; op.kind < HALAY_BARRIER; op.kind++) {
    halay_handle *handle = NULL;
    op.output = op.kind == HALAY_ALLREDUCE || op.kind == HALAY_BROADCAST ? values : NULL;
    OK(halay_submit(own, &op, 1, &handle));
    OK(halay_wait(handle));
    halay_handle_free(handle);
  }
  assert_int_equal(counters.allocations, before.allocations);
  assert_int_equal(counters.host_waits, before.host_waits);
  OK(halay_barrier(own, "the engine has let go of every handle"));
  device_free(own, values);
  assert_int_equal(counters.live_handles, handles - 1);
  OK(halay_shutdown(own));
}

TEST(a_write_in_place_has_only_that_tensor_checked_and_on_the_gpu) {
  halay_optimizer *optimizer = layers_create("adamw", (halay_optimizer_options){0}, LAYERS, 0);
  size_t usual = count_step(optimizer).bytes;
  OK(halay_param_mark_written(halay_optimizer_find(optimizer, "w2")));
  double_counters before = counters;
  OK(halay_step(optimizer, NULL));
  OK(halay_synchronize(optimizer));
  assert_int_equal(counters.bytes - before.bytes,
                   usual + (ranks > 1) * sizeof(float[LAYER_LENGTH]));
  assert_true(counters.downloaded_bytes - before.downloaded_bytes <= sizeof(uint32_t));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(looking_for_written_16_bit_weights_adds_2_bytes_and_no_launch) {
  for (int is_lamb = 0; is_lamb < 2; is_lamb++) {
    halay_optimizer *optimizer =
        one_typed_tensor(is_lamb ? "lamb" : "adamw", HALAY_BF16, LAYER_LENGTH, NULL);
    OK(halay_step(optimizer, NULL));
    OK(halay_synchronize(optimizer));
    double_counters step = count_step(optimizer);
    if (ranks == 1) assert_int_equal(step.launches, is_lamb ? 3 : 1);
    if (ranks == 1) assert_int_equal(step.bytes, (is_lamb ? 42 : 30) * LAYER_LENGTH);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(a_commit_survives_each_allocation_failing_and_nothing_leaks) {
  halay_context *own = NULL;
  halay_optimizer *optimizer = NULL;
  size_t before = counters.live_handles;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda"}, &own));
  OK(halay_optimizer_create(
      own, "lamb", &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .reproducible = true},
      &optimizer));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, (int64_t[]){9000}, 1, NULL));
  size_t failing = 0;
  for (halay_status status = HALAY_ERROR_RESOURCE; status != HALAY_OK;) {
    faults.allocations_until_full = ++failing * (rank == ranks - 1);
    status = halay_optimizer_commit(optimizer);
    if (status != HALAY_OK) FAILS(status, HALAY_ERROR_RESOURCE, "out of memory on GPU");
  }
  faults.allocations_until_full = 0;
  assert_true(failing > 5);
  OK(halay_accumulate(optimizer));
  OK(halay_step_async(optimizer, NULL));
  OK(halay_shutdown(own));
  assert_int_equal(counters.live_handles, before);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(launches_and_bytes_are_fixed_and_the_host_never_waits),
      cmocka_unit_test(no_step_waits_to_learn_if_the_one_before_was_finite),
      cmocka_unit_test(later_commits_and_ragged_tensors_add_no_launch),
      cmocka_unit_test(each_later_commit_creates_equally_many_events),
      cmocka_unit_test(each_strategy_uses_its_own_collectives),
      cmocka_unit_test(a_frozen_bucket_is_not_communicated),
      cmocka_unit_test(small_named_allreduces_fuse_into_one_call),
      cmocka_unit_test(an_odd_length_does_not_unalign_the_rest_of_a_fused_batch),
      cmocka_unit_test(after_init_no_operation_allocates_or_waits_for_the_gpu),
      cmocka_unit_test(a_write_in_place_has_only_that_tensor_checked_and_on_the_gpu),
      cmocka_unit_test(looking_for_written_16_bit_weights_adds_2_bytes_and_no_launch),
      cmocka_unit_test(a_commit_survives_each_allocation_failing_and_nothing_leaks),
  };
  return run_job_on("cuda", tests, COUNT(tests));
}
