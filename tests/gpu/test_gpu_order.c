/* Which work may overlap, judged by the dependencies in the doubles' trace. Needs two ranks. */

#include "tests/gpu/layers.h"
#include "tests/support/device_memory.h"

static const halay_optimizer_options usual = {0};

static void expect_both_overlaps(halay_optimizer *optimizer, cudaStream_t stream) {
  trace_start();
  layers_backward(optimizer, stream, 0);
  trace_mark("end of backward", stream);
  assert_int_equal(trace_count("ncclReduceScatter"), LAYERS);
  OK(halay_step_async(optimizer, NULL));
  layers_forward(optimizer, stream);
  for (int bucket = 0; bucket < LAYERS; bucket++)
    for (int layer = 0; layer < LAYERS; layer++) {
      assert_int_equal(trace_waits_for("ncclReduceScatter", bucket, "backward", layer),
                       layer <= bucket);
      assert_false(trace_waits_for("backward", layer, "ncclReduceScatter", bucket));
      assert_int_equal(trace_waits_for("forward", layer, "ncclAllGather", bucket), bucket <= layer);
      assert_false(trace_waits_for("ncclAllGather", bucket, "forward", layer));
    }
  assert_true(trace_waits_for("kernel", 0, "end of backward", 0));
}

TEST(reduce_scatter_overlaps_backward_and_allgather_overlaps_forward) {
  halay_optimizer *optimizer = layers_create("adamw", usual, LAYERS, 0);
  cudaStream_t own = NULL;
  assert_int_equal(cudaStreamCreateWithPriority(&own, cudaStreamNonBlocking, 0), cudaSuccess);
  expect_both_overlaps(optimizer, NULL);
  OK(halay_optimizer_set_stream(optimizer, own));
  trace_mark("first on the new stream", own);
  assert_true(trace_waits_for("first on the new stream", 0, "forward", LAYERS - 1));
  expect_both_overlaps(optimizer, own);
  assert_int_equal(cudaStreamDestroy(own), cudaSuccess);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(after_a_plain_step_the_stream_has_all_the_weights) {
  halay_optimizer *optimizer = layers_create("adamw", usual, LAYERS, 0);
  trace_start();
  OK(halay_step(optimizer, NULL));
  trace_mark("next", NULL);
  assert_true(trace_waits_for("next", 0, "ncclAllGather", 0));
  assert_int_equal(trace_count("ncclAllGather"), 1);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_bucket_is_packed_and_unpacked_while_its_neighbour_is_in_flight) {
  halay_optimizer *optimizer = layers_create(
      "sgd", (halay_optimizer_options){.compression = HALAY_COMPRESS_BF16}, LAYERS, 0);
  trace_start();
  OK(halay_step(optimizer, NULL));
  /* Each bucket has a kernel that packs, an exchange, and a kernel that sums. */
  for (int bucket = 0; bucket + 1 < LAYERS; bucket++) {
    assert_true(trace_waits_for("ncclSend", bucket, "kernel", 2 * bucket));
    assert_true(trace_waits_for("kernel", 2 * bucket + 1, "ncclSend", bucket));
    assert_false(trace_waits_for("kernel", 2 * bucket + 2, "ncclSend", bucket));
    assert_false(trace_waits_for("ncclSend", bucket + 1, "kernel", 2 * bucket + 1));
  }
  OK(halay_optimizer_destroy(optimizer));
}

/* Like a caching allocator, this returns memory that queued work on the stream still uses. */
static void *reuse_memory(size_t bytes, void *memory) {
  assert_int_equal(cudaMemsetAsync(memory, 0, bytes, NULL), cudaSuccess);
  trace_mark("earlier use", NULL);
  return memory;
}

TEST(a_callers_output_is_written_after_its_earlier_use) {
  float *input = device_floats(context, 1);
  float *output = device_floats(context, (size_t)ranks);
  trace_start();
  OK(halay_run(context,
               &(halay_op){HALAY_OP_DEFAULTS, .kind = HALAY_ALLGATHER, .name = "x", .input = input,
                           .shape = (int64_t[]){1}, .ndim = 1, .on_gpu = true,
                           .allocate_output = reuse_memory, .user = output},
               1));
  assert_true(trace_waits_for("ncclAllGather", 0, "earlier use", 0));
  device_free(context, input);
  device_free(context, output);
}

TEST(two_optimizers_marked_in_opposite_orders_issue_matching_nccl_calls) {
  halay_optimizer *both[] = {layers_create("adamw", usual, LAYERS, 0),
                             layers_create("adamw", usual, 2, 0)};
  trace_start();
  for (int i = 0; i < 2; i++) layers_backward(both[(i + rank) % 2], NULL, 0);
  assert_int_equal(trace_count("ncclReduceScatter"), LAYERS + 2);
  for (int i = 0; i < 2; i++) OK(halay_step(both[i], NULL));
  assert_int_equal(trace_count("ncclReduceScatter"), LAYERS + 2);
  for (int i = 0; i < 2; i++) OK(halay_optimizer_destroy(both[i]));
}

TEST(a_bucket_that_only_some_ranks_mark_waits_for_the_step) {
  halay_context *shared = context;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda"}, &context));
  halay_optimizer *other = layers_create("sgd", usual, 1, 0);
  halay_optimizer *optimizer = layers_create("adamw", usual, LAYERS, 0);
  trace_start();
  layers_backward(optimizer, NULL, rank == 0 ? 0 : LAYERS - 1);
  assert_int_equal(trace_count("ncclReduceScatter"), 1);
  assert_int_equal(cudaDeviceSynchronize(), cudaSuccess);
  OK(halay_step(other, NULL));
  OK(halay_optimizer_broadcast(optimizer, 0));
  OK(halay_optimizer_set(optimizer, "lr", rank));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "lr = 0");
  OK(halay_optimizer_set(optimizer, "lr", 1));
  OK(halay_step(optimizer, NULL));
  assert_int_equal(trace_count("ncclReduceScatter"), 1 + LAYERS);
  layers_backward(optimizer, NULL, rank == 1 ? 0 : LAYERS);
  OK(halay_shutdown(context));
  context = shared;
}

TEST(a_named_operation_overlaps_the_stream_until_it_is_waited_for) {
  float *values = device_floats(context, 8);
  halay_handle *handle = NULL;
  halay_op op = {HALAY_OP_DEFAULTS,       .name = "x", .output = values,
                 .shape = (int64_t[]){8}, .ndim = 1,   .on_gpu = true};
  trace_start();
  trace_mark("before", NULL);
  OK(halay_submit(context, &op, 1, &handle));
  OK(halay_barrier(context, "barrier"));
  trace_mark("meanwhile", NULL);
  OK(halay_wait(handle));
  trace_mark("after", NULL);
  assert_true(trace_waits_for("ncclAllReduce", 0, "before", 0));
  assert_false(trace_waits_for("meanwhile", 0, "ncclAllReduce", 0));
  assert_true(trace_waits_for("after", 0, "ncclAllReduce", 0));
  halay_handle_free(handle);
  device_free(context, values);
}

static void read_layers(halay_optimizer *optimizer, float *seen) {
  for (size_t i = 0; i < LAYERS; i++) {
    halay_param *layer = halay_optimizer_param(optimizer, i);
    OK(halay_param_wait(layer));
    device_copy(optimizer, seen, halay_param_data(layer), LAYER_LENGTH);
  }
}

/* Counts the races in a step whose nth cudaStreamWaitEvent is dropped, if it has that many. */
static size_t races_dropping(size_t nth) {
  halay_optimizer *optimizer = layers_create("sgd", usual, LAYERS, 0);
  float *seen = device_floats(context, LAYER_LENGTH);
  size_t before = counters.races;
  faults = (double_faults){.waits_until_dropped = nth, .only_counts_races = true};
  for (size_t i = LAYERS; i-- > 0;) {
    halay_param *layer = halay_optimizer_param(optimizer, i);
    device_copy(optimizer, halay_param_grad(layer), seen, LAYER_LENGTH);
    OK(halay_param_ready(layer));
  }
  read_layers(optimizer, seen);
  OK(halay_step_async(optimizer, NULL));
  OK(halay_zero_grad(optimizer));
  read_layers(optimizer, seen);
  OK(halay_optimizer_destroy(optimizer));
  faults = (double_faults){0};
  device_free(context, seen);
  return counters.races - before;
}

TEST(every_wait_in_a_step_is_needed_and_the_doubles_miss_none) {
  /* Each bucket has a wait before its reduce-scatter and one after its allgather. The update has
   * one before it and one after it. */
  const size_t waits = 2 * LAYERS + 2;
  for (size_t nth = 1; nth <= waits; nth++)
    if (races_dropping(nth) == 0) fail_msg("dropping wait %zu goes unnoticed", nth);
  assert_int_equal(races_dropping(waits + 1), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(reduce_scatter_overlaps_backward_and_allgather_overlaps_forward),
      cmocka_unit_test(after_a_plain_step_the_stream_has_all_the_weights),
      cmocka_unit_test(a_bucket_is_packed_and_unpacked_while_its_neighbour_is_in_flight),
      cmocka_unit_test(a_callers_output_is_written_after_its_earlier_use),
      cmocka_unit_test(two_optimizers_marked_in_opposite_orders_issue_matching_nccl_calls),
      cmocka_unit_test(a_bucket_that_only_some_ranks_mark_waits_for_the_step),
      cmocka_unit_test(a_named_operation_overlaps_the_stream_until_it_is_waited_for),
      cmocka_unit_test(every_wait_in_a_step_is_needed_and_the_doubles_miss_none),
  };
  return run_job_on("cuda", tests, COUNT(tests));
}
