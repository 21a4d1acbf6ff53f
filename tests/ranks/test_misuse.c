/* A program that omits a call that the manual asks for must get either the right result or an
 * error. The argument is the device. */
#include "runtime/optimizer.h"
#include "tests/support/device_memory.h"
#include "tests/support/tensors.h"

/* Every rank owns several blocks, and the last block is ragged. */
enum { LENGTH = 150 * 2048 + 7 };
static float values[LENGTH];

static const float *all(float value) {
  for (int i = 0; i < LENGTH; i++) values[i] = value;
  return values;
}

static halay_optimizer *sgd_on(halay_dtype dtype, const char *strategy) {
  halay_optimizer *optimizer =
      one_typed_tensor("sgd", dtype, LENGTH,
                       &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .strategy = strategy});
  OK(halay_optimizer_set(optimizer, "lr", 1));
  return optimizer;
}

/* Subtracts `gradient` from every weight. */
static halay_status step_by(halay_optimizer *optimizer, halay_dtype dtype, float gradient) {
  put_floats(optimizer, grads_of(optimizer, "w"), dtype, all(gradient), LENGTH);
  return halay_step(optimizer, NULL);
}

/* Writes `values` to the weights as the program's own code would, without telling Halay. */
static void write_directly(halay_optimizer *optimizer, halay_dtype dtype) {
  float *typed = device_floats(context, LENGTH);
  put_floats(optimizer, typed, dtype, values, LENGTH);
  device_copy(optimizer, weights_of(optimizer, "w"), typed, LENGTH / 2);
  OK(halay_synchronize(optimizer));
  device_free(context, typed);
}

TEST(a_write_that_is_refused_marks_no_weights) {
  halay_optimizer *optimizer = sgd_on(HALAY_F32, "sharded");
  OK(halay_step(optimizer, NULL));
  OK(halay_param_ready(halay_optimizer_find(optimizer, "w")));
  char *weights = (char *)weights_of(optimizer, "w");
  size_t up_to_gradient = (size_t)((char *)grads_of(optimizer, "w") - weights) + sizeof(float);
  char *host = zeros(up_to_gradient, 1);
  FAILS(halay_upload(optimizer, weights, host, up_to_gradient), HALAY_ERROR_ORDER, "marked ready");
  assert_false(optimizer->layout.needs_replica_check);
  free(host);
  OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(an_unmarked_write_of_one_16_bit_weight_is_kept) {
  static const int places[] = {5000, LENGTH - 2};
  static float masters[2][LENGTH];
  for (int variant = 0; variant < 8; variant++) {
    halay_dtype dtype = variant & 1 ? HALAY_F16 : HALAY_BF16;
    halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS,
                                       .strategy = variant & 2 ? "replicated" : "sharded"};
    int place = places[variant % 3 == 0];
    for (int is_marked = 0; is_marked < 2; is_marked++) {
      halay_optimizer *optimizer =
          one_typed_tensor(variant & 4 ? "lamb" : "sgd", dtype, LENGTH, &options);
      halay_param *param = halay_optimizer_param(optimizer, 0);
      OK(halay_optimizer_set(optimizer, "lr", 0x1p-14));
      put_floats(optimizer, weights_of(optimizer, "w"), dtype, all(4), LENGTH);
      /* Only the master weights can hold so small an update. */
      OK(step_by(optimizer, dtype, 1));
      all(4);
      values[place] = 2;
      write_directly(optimizer, dtype);
      if (is_marked) OK(halay_param_mark_written(param));
      OK(step_by(optimizer, dtype, 1));
      get_floats(optimizer, values, weights_of(optimizer, "w"), dtype, LENGTH);
      NEAR(values[place], 2, 0);
      OK(halay_param_read_state(param, "master", masters[is_marked], LENGTH));
      OK(halay_optimizer_destroy(optimizer));
    }
    assert_memory_equal(masters[0], masters[1], sizeof masters[0]);
    if (!(variant & 4)) NEAR(masters[0][place - 1], 4 - 0x1p-13, 0);
  }
}

TEST(two_optimizers_that_adopt_the_same_16_bit_weights_keep_each_others_updates) {
  float *weights = device_floats(context, LENGTH);
  float *grads = device_floats(context, LENGTH);
  halay_optimizer *both[2];
  for (int i = 0; i < 2; i++) {
    OK(halay_optimizer_create(context, "sgd", NULL, &both[i]));
    OK(halay_optimizer_set(both[i], "lr", 1));
    OK(halay_optimizer_adopt(both[i], "w", HALAY_BF16, (int64_t[]){LENGTH}, 1, weights, grads,
                             NULL));
    OK(halay_optimizer_commit(both[i]));
  }
  for (int step = 0; step < 4; step++) OK(step_by(both[step % 2], HALAY_BF16, 1));
  get_floats(both[0], values, weights, HALAY_BF16, LENGTH);
  for (int i = 0; i < LENGTH; i++) NEAR(values[i], -4, 0);
  for (int i = 0; i < 2; i++) OK(halay_optimizer_destroy(both[i]));
  device_free(context, weights);
  device_free(context, grads);
}

TEST(one_weight_that_a_call_of_halays_writes_needs_no_mark) {
  halay_optimizer *optimizer = sgd_on(HALAY_BF16, "sharded");
  float *five = device_floats(context, 1);
  put_floats(optimizer, five, HALAY_F32, all(5), 1);
  uint16_t *weights = (uint16_t *)weights_of(optimizer, "w");
  OK(step_by(optimizer, HALAY_BF16, 1));
  put_floats(optimizer, weights + 1000, HALAY_BF16, all(9), 1);
  OK(step_by(optimizer, HALAY_BF16, 1));
  OK(halay_scale(context, (halay_array){weights + 1001, 1, HALAY_BF16},
                 (halay_array){five, 1, HALAY_F32}, 1, NULL));
  OK(step_by(optimizer, HALAY_BF16, 1));
  get_floats(optimizer, values, weights + 1000, HALAY_BF16, 3);
  assert_memory_equal(values, ((float[]){7, 4, -3}), sizeof(float[3]));
  OK(halay_optimizer_destroy(optimizer));
  device_free(context, five);
}

/* The tensors' order in memory differs from the order in which they are added and committed. */
TEST(an_upload_on_one_rank_is_named_by_the_next_step) {
  static const char *const names[] = {"c", "a", "b"};
  float *memory = device_floats(context, 12);
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, "sgd", NULL, &optimizer));
  for (size_t i = 0; i < COUNT(names); i++) {
    float *weights = memory + 2 * (size_t)(names[i][0] - 'a');
    OK(halay_optimizer_adopt(optimizer, names[i], HALAY_F32, (int64_t[]){2}, 1, weights,
                             weights + 6, NULL));
    OK(halay_optimizer_commit(optimizer));
    put_floats(optimizer, weights, HALAY_F32, all(0), 2);
  }
  static const struct {
    int first, length;
    const char *error;
  } writes[] = {{1, 1, "weights of 'a'"}, {2, 2, "weights of 'b'"}, {1, 4, "weights of 'c'"}};
  for (size_t i = 0; i < COUNT(writes) && ranks > 1; i++) {
    OK(halay_optimizer_broadcast(optimizer, 0));
    OK(halay_zero_grad(optimizer));
    OK(halay_step(optimizer, NULL));
    /* Only the last weight of the upload differs between ranks. */
    all(0);
    values[writes[i].length - 1] = (float)rank;
    put_floats(optimizer, memory + writes[i].first, HALAY_F32, values, writes[i].length);
    OK(halay_zero_grad(optimizer));
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, writes[i].error);
  }
  OK(halay_optimizer_destroy(optimizer));
  device_free(context, memory);
}

TEST(a_ready_gradient_cannot_be_scaled) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_array gradient = {grads_of(optimizer, "w"), 1, HALAY_F32};
  OK(halay_param_ready(halay_optimizer_param(optimizer, 0)));
  FAILS(halay_unscale(context, gradient, gradient, 2, NULL), HALAY_ERROR_ORDER,
        "halay_unscale: the gradient of 'w' has been marked ready");
  OK(halay_step(optimizer, NULL));
  OK(halay_unscale(context, gradient, gradient, 2, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

/* Only between GPUs do weights arrive after the step has returned. */
TEST(a_gradient_from_weights_that_were_still_arriving_is_refused) {
  halay_optimizer *optimizer = sgd_on(HALAY_F32, "sharded");
  OK(halay_step_async(optimizer, NULL));
  if (rank > 0) OK(halay_param_wait(halay_optimizer_param(optimizer, 0)));
  if (job_has_gpu() && ranks > 1)
    FAILS(step_by(optimizer, HALAY_F32, 1), HALAY_ERROR_ORDER, "no halay_param_wait");
  OK(halay_param_wait(halay_optimizer_param(optimizer, 0)));
  OK(halay_zero_grad(optimizer));
  OK(halay_step_async(optimizer, NULL));
  /* A rank with no samples has no forward pass. */
  OK(halay_set_sample_weight(optimizer, 0));
  OK(step_by(optimizer, HALAY_F32, 0));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(the_per_thread_stream_is_refused_where_another_thread_would_use_it) {
  void *per_thread = (void *)2; /* NOLINT(performance-no-int-to-ptr): cudaStreamPerThread */
  if (!job_has_gpu()) skip();
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  FAILS(halay_optimizer_set_stream(optimizer, per_thread), HALAY_ERROR_ARGUMENT,
        "cudaStreamPerThread");
  halay_op gather = {HALAY_OP_DEFAULTS,
                     .kind = HALAY_ALLGATHER,
                     .name = "x",
                     .shape = (int64_t[]){1},
                     .ndim = 1,
                     .on_gpu = true,
                     .input = weights_of(optimizer, "w"),
                     .stream = per_thread};
  halay_handle *handle = NULL;
  FAILS(halay_submit(context, &gather, 1, &handle), HALAY_ERROR_ARGUMENT, "cudaStreamPerThread");
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_group_on_two_streams_is_refused) {
  if (!job_has_gpu()) skip();
  float *memory = device_floats(context, 2);
  halay_op ops[] = {{HALAY_OP_DEFAULTS, .name = "x", .output = memory, .on_gpu = true},
                    {HALAY_OP_DEFAULTS, .output = memory + 1, .on_gpu = true, .stream = values}};
  FAILS(halay_run(context, ops, 2), HALAY_ERROR_ARGUMENT, "its stream is not the group's");
  device_free(context, memory);
}

TEST(a_group_may_share_inputs_but_not_outputs) {
  static const struct {
    int inputs[2], outputs[2];
    bool is_refused;
  } groups[] = {{{0, 0}, {0, 0}, true}, {{0, 1}, {0, 1}, true},  {{0, 3}, {4, 6}, true},
                {{5, 0}, {2, 4}, true}, {{0, 1}, {6, 4}, false}, {{2, 0}, {2, 0}, false}};
  halay_op ops[2] = {{HALAY_OP_DEFAULTS, .name = "x", .shape = (int64_t[]){2}, .ndim = 1}};
  ops[1] = ops[0];
  for (size_t i = 0; i < COUNT(groups); i++) {
    for (int k = 0; k < 2; k++) {
      ops[k].input = values + groups[i].inputs[k];
      ops[k].output = values + groups[i].outputs[k];
    }
    FAILS(halay_run(context, ops, 2), groups[i].is_refused ? HALAY_ERROR_ARGUMENT : HALAY_OK,
          groups[i].is_refused ? "'x': operations 0 and 1 of the group overlap" : "");
  }
  /* Overlapping views of one tensor receive the same values twice, which does no harm. */
  ops[0].kind = HALAY_BROADCAST;
  ops[1] = ops[0];
  OK(halay_run(context, ops, 2));
}

TEST(the_shutdown_returns_an_unreported_failure) {
  if (ranks == 1) skip();
  halay_op op = {HALAY_OP_DEFAULTS, .name = "x", .output = values, .shape = (int64_t[]){1 + rank},
                 .ndim = 1};
  /* Without the barrier, a rank has usually left by the time that the mismatch is found. */
  for (int trial = 0; trial < 6; trial++) {
    halay_context *own = context_of_first(ranks);
    OK(halay_submit(own, &op, 1, NULL));
    if (trial % 2) OK(halay_barrier(own, "after x"));
    FAILS(halay_shutdown(own), HALAY_ERROR_MISMATCH,
          "no handle or callback failed: 'x': rank 0 has");
  }
}

TEST(an_outfeed_whose_filters_match_no_key_is_refused) {
  halay_outfeed_options misspelt = {HALAY_OUTFEED_DEFAULTS, .filters = (const char *[]){"W"},
                                    .filter_count = 1};
  halay_optimizer *optimizer = NULL;
  halay_outfeed *queue = NULL;
  OK(halay_outfeed_create(context, 0, &queue));
  OK(halay_optimizer_create(context, "sgd", NULL, &optimizer));
  if (rank == 0) OK(halay_optimizer_add_outfeed(optimizer, queue, &misspelt));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(optimizer));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ARGUMENT, "part of any key, such as 'w_grad'");
  OK(halay_optimizer_remove_outfeeds(optimizer));
  FAILS(halay_optimizer_add_outfeed(optimizer, queue, &misspelt), HALAY_ERROR_ARGUMENT,
        "part of any key");
  OK(halay_step(optimizer, NULL));
  OK(halay_optimizer_destroy(optimizer));
}

TEST(state_that_one_rank_writes_is_named_by_the_next_step) {
  if (ranks == 1) skip();
  halay_optimizer *optimizer = one_tensor("adamw", 1);
  OK(halay_step(optimizer, NULL));
  if (rank == 0) OK(halay_param_write_state(halay_optimizer_param(optimizer, 0), "m", all(1), 1));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "written state 'm' of 'w'");
  OK(halay_optimizer_destroy(optimizer));
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_write_that_is_refused_marks_no_weights),
      cmocka_unit_test(an_unmarked_write_of_one_16_bit_weight_is_kept),
      cmocka_unit_test(two_optimizers_that_adopt_the_same_16_bit_weights_keep_each_others_updates),
      cmocka_unit_test(one_weight_that_a_call_of_halays_writes_needs_no_mark),
      cmocka_unit_test(an_upload_on_one_rank_is_named_by_the_next_step),
      cmocka_unit_test(a_ready_gradient_cannot_be_scaled),
      cmocka_unit_test(a_gradient_from_weights_that_were_still_arriving_is_refused),
      cmocka_unit_test(the_per_thread_stream_is_refused_where_another_thread_would_use_it),
      cmocka_unit_test(a_group_on_two_streams_is_refused),
      cmocka_unit_test(a_group_may_share_inputs_but_not_outputs),
      cmocka_unit_test(the_shutdown_returns_an_unreported_failure),
      cmocka_unit_test(an_outfeed_whose_filters_match_no_key_is_refused),
      cmocka_unit_test(state_that_one_rank_writes_is_named_by_the_next_step),
  };
  if (argc > 2) cmocka_set_test_filter(argv[2]);
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
