/* Gradients and weights in a framework's memory. The arguments are the device, and which tests to
 * run. */
#include "tests/support/noise.h"
#include "tests/support/tensors.h"

#include <stdio.h>

enum { TENSORS = 6, LONGEST = 9001, STEPS = 3 };
static const int64_t lengths[TENSORS] = {1, 0, 2049, 63, LONGEST, 16};
static const halay_optimizer_options borrowing = {HALAY_OPTIMIZER_DEFAULTS,
                                                  .borrows_gradients = true};

typedef struct recipe {
  const char *optimizer, *strategy;
  halay_dtype dtype;
  double max_grad_norm;
  bool adopts, lacks_gradients, marks_ready, joins;
  bool expects_equal, are_equal; /* of the ranks' gradients */
} recipe;

typedef struct trainer {
  recipe plan;
  bool borrows;
  halay_optimizer *optimizer;
  /* These are the test's own memory, or NULL. */
  void *weights[TENSORS], *grads[TENSORS];
} trainer;

static void *new_tensor(int64_t length) {
  return tensor_allocate(job_has_gpu(), (size_t)length + 1);
}

static void free_tensor(void *memory) {
  if (memory) tensor_free(job_has_gpu(), memory);
}

static const double *noise(halay_dtype dtype, int64_t length, uint64_t seed) {
  static float drawn[LONGEST];
  static double values[LONGEST];
  noise_fill(drawn, (size_t)length, seed);
  for (int64_t i = 0; i < length; i++) values[i] = as_stored(dtype, drawn[i]);
  return values;
}

static void write_values(void *memory, halay_dtype dtype, const double *values, int64_t length) {
  if (length > 0) tensor_write(job_has_gpu(), memory, dtype, values, (size_t)length);
}

/* halay_download waits for the step, which on a GPU may still be running. */
static const float *floats_at(const trainer *self, const void *memory, int tensor) {
  static float values[LONGEST];
  if (lengths[tensor] > 0)
    get_floats(self->optimizer, values, memory, self->plan.dtype, lengths[tensor]);
  return values;
}

static halay_param *param_at(const trainer *self, int tensor) {
  return halay_optimizer_param(self->optimizer, (size_t)tensor);
}

static trainer trainer_create(recipe plan, bool borrows) {
  trainer self = {.plan = plan, .borrows = borrows};
  /* With more than two ranks, the order of NCCL's sums depends on how the buffers are cut. */
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = plan.strategy,
                                     .bucket_bytes = 16384, .borrows_gradients = borrows,
                                     .reproducible = job_has_gpu() && ranks > 2 && !plan.are_equal};
  OK(halay_optimizer_create(context, plan.optimizer, &options, &self.optimizer));
  OK(halay_optimizer_set(self.optimizer, "lr", 0.01));
  OK(halay_optimizer_set(self.optimizer, "weight_decay", 0.1));
  OK(halay_optimizer_set(self.optimizer, "max_grad_norm", plan.max_grad_norm));
  for (int k = 0; k < TENSORS; k++) {
    char name[16];
    snprintf(name, sizeof name, "t%d", k);
    if (borrows && plan.adopts && k != TENSORS - 1) {
      self.weights[k] = new_tensor(lengths[k]);
      OK(halay_optimizer_adopt(self.optimizer, name, plan.dtype, &lengths[k], 1, self.weights[k],
                               NULL, NULL));
    } else {
      OK(halay_optimizer_add(self.optimizer, name, plan.dtype, &lengths[k], 1, NULL));
    }
  }
  OK(halay_optimizer_commit(self.optimizer));
  for (int k = 0; k < TENSORS; k++)
    write_values(halay_param_data(param_at(&self, k)), plan.dtype,
                 noise(plan.dtype, lengths[k], (uint64_t)k), lengths[k]);
  OK(halay_optimizer_broadcast(self.optimizer, 0));
  return self;
}

static void trainer_destroy(trainer *self) {
  OK(halay_optimizer_destroy(self->optimizer));
  for (int k = 0; k < TENSORS; k++) {
    free_tensor(self->weights[k]);
    free_tensor(self->grads[k]);
  }
}

static void move_weights(trainer *self, int tensor) {
  static double values[LONGEST];
  void *moved = new_tensor(lengths[tensor]);
  const float *old = floats_at(self, self->weights[tensor], tensor);
  for (int64_t i = 0; i < lengths[tensor]; i++) values[i] = old[i];
  write_values(moved, self->plan.dtype, values, lengths[tensor]);
  OK(halay_optimizer_set_weights(self->optimizer, (size_t)tensor, 1, &moved));
  free_tensor(self->weights[tensor]);
  self->weights[tensor] = moved;
}

static const double *gradient_values(const trainer *self, int step, int tensor) {
  uint64_t seed = (uint64_t)(1 + step) << 16 | (uint64_t)tensor;
  /* Gradients that are only expected to be equal differ in their last tensor. */
  if (!self->plan.expects_equal || (!self->plan.are_equal && tensor == TENSORS - 1))
    seed |= (uint64_t)rank << 8;
  /* Equal terms of few bits add up exactly, in any order. */
  return noise(self->plan.are_equal ? HALAY_BF16 : self->plan.dtype, lengths[tensor], seed);
}

/* In step 1, no rank has the gradient of tensor 2. */
static bool has_gradient(const trainer *self, int step, int tensor) {
  bool is_missing =
      (step + tensor + (self->plan.are_equal ? 0 : rank)) % 3 == 0 || (step == 1 && tensor == 2);
  return !self->plan.lacks_gradients || !is_missing;
}

/* A borrowed gradient has a new address in every step. */
static void give_gradient(trainer *self, int step, int tensor) {
  halay_param *param = param_at(self, tensor);
  bool exists = has_gradient(self, step, tensor);
  void *memory = NULL;
  if (exists) memory = self->borrows ? new_tensor(lengths[tensor]) : halay_param_grad(param);
  if (exists)
    write_values(memory, self->plan.dtype, gradient_values(self, step, tensor), lengths[tensor]);
  if (!self->borrows) {
    OK(halay_param_set_has_grad(param, exists));
    return;
  }
  free_tensor(self->grads[tensor]);
  self->grads[tensor] = memory;
  /* Giving NULL and giving nothing mean the same. */
  if (exists || step % 2)
    OK(halay_optimizer_set_gradients(self->optimizer, (size_t)tensor, 1, (const void *[]){memory}));
}

static void assert_gradient_is_intact(const trainer *self, int step, int tensor) {
  const float *found = floats_at(self, self->grads[tensor], tensor);
  const double *given = gradient_values(self, step, tensor);
  for (int64_t i = 0; i < lengths[tensor]; i++) NEAR(found[i], given[i], 0);
}

static void train(trainer *self) {
  int steps = self->plan.joins && rank > 0 ? 1 : STEPS;
  for (int step = 0; step < steps; step++) {
    for (int k = TENSORS; k-- > 0;) {
      give_gradient(self, step, k);
      if (self->plan.marks_ready && (rank + step) % 3 != 2)
        OK(halay_param_ready(param_at(self, k)));
    }
    if (step == 1 && self->weights[2] && !self->plan.joins) move_weights(self, 2);
    if (self->borrows && self->plan.expects_equal)
      OK(halay_expect_equal_gradients(self->optimizer));
    OK(halay_step(self->optimizer, NULL));
    for (int k = 0; k < TENSORS; k++)
      if (self->grads[k]) assert_gradient_is_intact(self, step, k);
  }
  if (self->plan.joins) OK(halay_join(context, NULL));
}

static void assert_same_bits(const trainer *one, const trainer *other, int tensor) {
  static const char *const slots[] = {"m", "v", "master"};
  static float ours[LONGEST];
  static float theirs[LONGEST];
  halay_param *our_param = param_at(one, tensor);
  halay_param *their_param = param_at(other, tensor);
  size_t bytes = (size_t)lengths[tensor] * sizeof(float);
  assert_int_equal(halay_param_update_count(our_param), halay_param_update_count(their_param));
  memcpy(ours, floats_at(one, halay_param_data(our_param), tensor), bytes);
  assert_memory_equal(ours, floats_at(other, halay_param_data(their_param), tensor), bytes);
  for (size_t i = 0; i < COUNT(slots) - (one->plan.dtype == HALAY_F32); i++) {
    OK(halay_param_read_state(our_param, slots[i], ours, lengths[tensor]));
    OK(halay_param_read_state(their_param, slots[i], theirs, lengths[tensor]));
    assert_memory_equal(ours, theirs, bytes);
  }
}

TEST(borrowed_gradients_give_the_same_bits_and_are_never_written) {
  uint64_t seed = (uint64_t)ranks;
  for (unsigned trial = 0; trial < (job_has_gpu() ? 16U : 64U); trial++) {
    recipe plan = {.optimizer = trial & 1 ? "lamb" : "adamw",
                   .dtype = trial & 2 ? HALAY_BF16 : HALAY_F32,
                   .strategy = trial & 4 ? "replicated" : "sharded",
                   .max_grad_norm = trial & 8 ? 0.5 : 0};
    if (trial % 5 > 1 && !(trial & 4)) plan.strategy = "hybrid";
    plan.adopts = one_in(&seed, 2);
    plan.lacks_gradients = one_in(&seed, 2);
    plan.marks_ready = one_in(&seed, 2);
    plan.joins = one_in(&seed, 3);
    plan.expects_equal = one_in(&seed, 2);
    /* The mean of equal terms is exact only if their number is a power of two. */
    plan.are_equal = plan.expects_equal && !one_in(&seed, 3) && ranks != 3;
    trainer ordinary = trainer_create(plan, false);
    train(&ordinary);
    trainer borrower = trainer_create(plan, true);
    train(&borrower);
    for (int k = 0; k < TENSORS; k++) assert_same_bits(&borrower, &ordinary, k);
    trainer_destroy(&borrower);
    trainer_destroy(&ordinary);
  }
}

/* Plain SGD over the adopted "a", the variable "v", the adopted "b" and the owned "c". Each has one
 * element. */
typedef struct scalars {
  halay_optimizer *optimizer;
  float *memory; /* "a", "b", a spare, and the gradients 1 and 2 */
  const void *one, *two;
} scalars;

static scalars scalars_create(void) {
  scalars self = {.memory = new_tensor(5)};
  write_values(self.memory, HALAY_F32, (double[]){0, 0, 7, 1, 2}, 5);
  self.one = self.memory + 3;
  self.two = self.memory + 4;
  OK(halay_optimizer_create(context, "sgd", &borrowing, &self.optimizer));
  OK(halay_optimizer_set(self.optimizer, "lr", 1));
  OK(halay_optimizer_adopt(self.optimizer, "a", HALAY_F32, NULL, 0, self.memory, NULL, NULL));
  OK(halay_optimizer_add_variable(self.optimizer, "v", HALAY_F32, NULL, 0, NULL, NULL));
  OK(halay_optimizer_adopt(self.optimizer, "b", HALAY_F32, NULL, 0, self.memory + 1, NULL, NULL));
  OK(halay_optimizer_add(self.optimizer, "c", HALAY_F32, NULL, 0, NULL));
  OK(halay_optimizer_commit(self.optimizer));
  return self;
}

static void scalars_destroy(scalars *self) {
  OK(halay_optimizer_destroy(self->optimizer));
  free_tensor(self->memory);
}

static float value_at(const scalars *self, const void *memory) {
  float value = NAN;
  get_floats(self->optimizer, &value, memory, HALAY_F32, 1);
  return value;
}

static void step_and_expect(const scalars *self, float a, float b, float c) {
  OK(halay_step(self->optimizer, NULL));
  NEAR(value_at(self, weights_of(self->optimizer, "a")), a, 1e-6);
  NEAR(value_at(self, weights_of(self->optimizer, "b")), b, 1e-6);
  NEAR(value_at(self, weights_of(self->optimizer, "c")), c, 1e-6);
}

TEST(a_step_uses_the_latest_addresses_and_forgets_them) {
  scalars net = scalars_create();
  OK(halay_optimizer_set_gradients(net.optimizer, 0, 4,
                                   (const void *[]){net.one, net.one, net.one, net.one}));
  OK(halay_optimizer_set_gradients(net.optimizer, 2, 1, &net.two));
  OK(halay_optimizer_set_gradients(net.optimizer, 4, 0, NULL));
  step_and_expect(&net, -1, -2, -1);
  OK(halay_optimizer_set_gradients(net.optimizer, 2, 2, (const void *[]){net.one, net.two}));
  OK(halay_optimizer_set_gradients(net.optimizer, 2, 1, (const void *[]){NULL}));
  step_and_expect(&net, -1, -2, -3);
  NEAR(value_at(&net, weights_of(net.optimizer, "v")), 0, 0);
  scalars_destroy(&net);
}

TEST(weights_may_move_and_change_places) {
  scalars net = scalars_create();
  OK(halay_optimizer_set_weights(net.optimizer, 0, 3,
                                 (void *[]){net.memory + 1, NULL, net.memory + 2}));
  OK(halay_optimizer_set_gradients(net.optimizer, 0, 3, (const void *[]){net.one, NULL, net.two}));
  step_and_expect(&net, -1, 5, 0);
  NEAR(value_at(&net, net.memory), 0, 0);
  NEAR(value_at(&net, net.memory + 2), 5, 1e-6);
  scalars_destroy(&net);
}

TEST(refused_addresses_change_nothing) {
  scalars net = scalars_create();
  halay_optimizer *optimizer = net.optimizer;
  void *spare = net.memory + 2;
  void *unaligned = (char *)spare + 1;
  FAILS(halay_optimizer_set_gradients(NULL, 0, 1, &net.one), HALAY_ERROR_ARGUMENT, "optimizer");
  FAILS(halay_optimizer_set_gradients(optimizer, 0, 1, NULL), HALAY_ERROR_ARGUMENT, "NULL");
  FAILS(halay_optimizer_set_gradients(optimizer, 4, 1, &net.one), HALAY_ERROR_ARGUMENT,
        "not 1 tensor(s) from index 4 on, of 4");
  FAILS(halay_optimizer_set_gradients(optimizer, 2, SIZE_MAX, &net.one), HALAY_ERROR_ARGUMENT,
        "from index 2 on");
  FAILS(halay_optimizer_set_gradients(optimizer, 0, 1, (const void *[]){unaligned}),
        HALAY_ERROR_ARGUMENT, "'a' is not aligned");
  FAILS(halay_optimizer_set_weights(NULL, 0, 1, &spare), HALAY_ERROR_ARGUMENT, "optimizer");
  FAILS(halay_optimizer_set_weights(optimizer, 0, 1, NULL), HALAY_ERROR_ARGUMENT, "NULL");
  FAILS(halay_optimizer_set_weights(optimizer, 5, 0, &spare), HALAY_ERROR_ARGUMENT, "index 5");
  FAILS(halay_optimizer_set_weights(optimizer, 0, 1, &unaligned), HALAY_ERROR_ARGUMENT,
        "'a' is not aligned");
  FAILS(halay_optimizer_set_weights(optimizer, 0, 3, (void *[]){spare, NULL, NULL}),
        HALAY_ERROR_ARGUMENT, "'b' cannot move to NULL");
  FAILS(halay_optimizer_set_weights(optimizer, 0, 3, (void *[]){spare, NULL, spare}),
        HALAY_ERROR_ARGUMENT, "'a' overlaps the data of 'b'");
  FAILS(halay_optimizer_set_weights(optimizer, 3, 1, &spare), HALAY_ERROR_ARGUMENT,
        "'c' cannot move, since they are in Halay's memory");
  if (job_has_gpu()) {
    float on_host = 0;
    FAILS(halay_optimizer_set_gradients(optimizer, 0, 1, (const void *[]){&on_host}),
          HALAY_ERROR_ARGUMENT, "gradient of tensor 'a' is not in the memory of GPU");
    FAILS(halay_optimizer_set_weights(optimizer, 0, 1, (void *[]){&on_host}), HALAY_ERROR_ARGUMENT,
          "data of tensor 'a' is not in the memory of GPU");
  }
  OK(halay_optimizer_set_gradients(optimizer, 2, 1, &net.two));
  step_and_expect(&net, 0, -2, 0);
  NEAR(value_at(&net, spare), 7, 0);
  scalars_destroy(&net);
}

TEST(a_ready_gradient_is_final) {
  scalars net = scalars_create();
  OK(halay_optimizer_set_gradients(net.optimizer, 0, 1, &net.one));
  OK(halay_param_ready(halay_optimizer_find(net.optimizer, "a")));
  FAILS(halay_optimizer_set_gradients(net.optimizer, 0, 1, &net.two), HALAY_ERROR_ORDER,
        "'a' has been marked ready");
  OK(halay_optimizer_set_gradients(net.optimizer, 0, 3, (const void *[]){net.one, NULL, net.two}));
  step_and_expect(&net, -1, -2, 0);
  scalars_destroy(&net);
}

TEST(withdrawing_ready_gradients_is_no_step_and_keeps_a_request_to_stop) {
  scalars net = scalars_create();
  OK(halay_optimizer_set_gradients(net.optimizer, 0, 4,
                                   (const void *[]){net.one, NULL, net.one, net.one}));
  for (size_t i = 0; i < 4; i++)
    if (i != 1) OK(halay_param_ready(halay_optimizer_param(net.optimizer, i)));
  if (rank == 0) OK(halay_request_stop(net.optimizer));
  OK(halay_withdraw_gradients(net.optimizer));
  OK(halay_optimizer_set_gradients(net.optimizer, 0, 1, &net.two));
  step_and_expect(&net, -2, 0, 0);
  assert_true(halay_should_stop(net.optimizer));
  assert_int_equal(halay_optimizer_steps_taken(net.optimizer), 1);
  scalars_destroy(&net);
}

TEST(calls_that_do_not_suit_the_option_are_refused) {
  scalars net = scalars_create();
  halay_optimizer *ordinary = one_tensor("sgd", 1);
  void *spare = net.memory + 2;
  FAILS(halay_optimizer_set_gradients(ordinary, 0, 1, &net.one), HALAY_ERROR_ARGUMENT,
        "needs the option borrows_gradients");
  FAILS(halay_optimizer_set_weights(ordinary, 0, 1, &spare), HALAY_ERROR_ARGUMENT,
        "needs the option borrows_gradients");
  FAILS(halay_expect_equal_gradients(ordinary), HALAY_ERROR_ARGUMENT,
        "needs the option borrows_gradients");
  FAILS(halay_withdraw_gradients(ordinary), HALAY_ERROR_ARGUMENT,
        "needs the option borrows_gradients");
  FAILS(halay_accumulate(net.optimizer), HALAY_ERROR_UNSUPPORTED, "never writes to borrowed");
  FAILS(halay_zero_grad(net.optimizer), HALAY_ERROR_UNSUPPORTED, "never writes to borrowed");
  FAILS(halay_optimizer_adopt(net.optimizer, "d", HALAY_F32, NULL, 0, spare, net.memory + 3, NULL),
        HALAY_ERROR_ARGUMENT, "adopt 'd' with a NULL one");
  OK(halay_optimizer_adopt(net.optimizer, "d", HALAY_F32, NULL, 0, spare, NULL, NULL));
  FAILS(halay_optimizer_set_gradients(net.optimizer, 4, 1, &net.one), HALAY_ERROR_ORDER, "commit");
  FAILS(halay_optimizer_set_weights(net.optimizer, 4, 1, &spare), HALAY_ERROR_ORDER, "commit");
  OK(halay_optimizer_destroy(ordinary));
  scalars_destroy(&net);
}

TEST(all_ranks_must_borrow_or_none) {
  if (ranks == 1) return;
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, "sgd", rank == 0 ? &borrowing : NULL, &optimizer));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_MISMATCH, "borrows_gradients");
  OK(halay_optimizer_destroy(optimizer));
}

static halay_handle *start_sum(const char *name, void *value) {
  halay_handle *handle = NULL;
  halay_op op = {HALAY_OP_DEFAULTS, .dtype = HALAY_F32, .name = name, .output = value};
  OK(halay_submit(context, &op, 1, &handle));
  return handle;
}

TEST(a_wait_ends_early_only_for_the_name_that_another_rank_needs) {
  float question = 1;
  float loss = 1;
  float unrelated = 1;
  bool is_needed = false;
  halay_handle *other = rank == 0 ? start_sum("unrelated", &unrelated) : NULL;
  halay_handle *waited = rank == 0 ? NULL : start_sum("loss", &loss);
  if (waited) {
    OK(halay_wait_unless_needed(waited, "question", &is_needed));
    assert_true(is_needed);
  }
  halay_handle *asked = start_sum("question", &question);
  /* A name that this rank has submitted is not needed of it. */
  OK(halay_wait_unless_needed(asked, "question", &is_needed));
  assert_false(is_needed);
  NEAR(question, ranks, 0);
  if (!waited) waited = start_sum("loss", &loss);
  OK(halay_wait_unless_needed(waited, "question", &is_needed));
  assert_false(is_needed);
  NEAR(loss, ranks, 0);
  if (!other) other = start_sum("unrelated", &unrelated);
  OK(halay_wait(other));
  halay_handle_free(other);
  halay_handle_free(asked);
  halay_handle_free(waited);
}

TEST(a_wait_unless_needed_reports_errors) {
  float value = 1;
  bool is_needed = true;
  halay_handle *handle = NULL;
  halay_op op = {HALAY_OP_DEFAULTS, .dtype = HALAY_F32, .name = "sum or maximum", .output = &value,
                 .reduction = rank == 0 ? HALAY_SUM : HALAY_MAX};
  OK(halay_submit(context, &op, 1, &handle));
  FAILS(halay_wait_unless_needed(NULL, "x", &is_needed), HALAY_ERROR_ARGUMENT, "handle");
  FAILS(halay_wait_unless_needed(handle, NULL, &is_needed), HALAY_ERROR_ARGUMENT, "name");
  FAILS(halay_wait_unless_needed(handle, "x", NULL), HALAY_ERROR_ARGUMENT, "is_needed");
  if (ranks > 1)
    FAILS(halay_wait_unless_needed(handle, "x", &is_needed), HALAY_ERROR_MISMATCH,
          "sum or maximum");
  else
    OK(halay_wait_unless_needed(handle, "x", &is_needed));
  assert_false(is_needed);
  halay_handle_free(handle);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(borrowed_gradients_give_the_same_bits_and_are_never_written),
      cmocka_unit_test(a_step_uses_the_latest_addresses_and_forgets_them),
      cmocka_unit_test(weights_may_move_and_change_places),
      cmocka_unit_test(refused_addresses_change_nothing),
      cmocka_unit_test(a_ready_gradient_is_final),
      cmocka_unit_test(withdrawing_ready_gradients_is_no_step_and_keeps_a_request_to_stop),
      cmocka_unit_test(calls_that_do_not_suit_the_option_are_refused),
      cmocka_unit_test(all_ranks_must_borrow_or_none),
      cmocka_unit_test(a_wait_ends_early_only_for_the_name_that_another_rank_needs),
      cmocka_unit_test(a_wait_unless_needed_reports_errors),
  };
  if (argc > 2) cmocka_set_test_filter(argv[2]);
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
