/* Muon, alone and beside other algorithms in one optimizer. The argument is the device. */
#include "core/containers/hash.h"
#include "kernels/newton_schulz.h"
#include "runtime/step/matrices/workspace.h"
#include "tests/support/device_memory.h"
#include "tests/support/muon_model.h"
#include "tests/support/noise.h"
#include "tests/support/tensors.h"

#include <mpi.h>
#include <stdio.h>

enum { MATRICES = 8, TENSORS = MATRICES + 2, MAX_LENGTH = 16384, STEPS = 3 };
static const double lr = 0.02;
/* The last two are for another algorithm, and one of them is a matrix too. */
static const int64_t shapes[TENSORS][2] = {{33, 470}, {90, 70}, {1, 9},  {0, 4},   {41, 41},
                                           {7, 1},    {20, 99}, {8, 30}, {60, 50}, {77}};

typedef struct setup {
  halay_context *where;
  halay_optimizer_options options;
  const char *other; /* the preset of the tensors after the matrices */
  halay_dtype dtype;
  bool adopts, commits_twice, accumulates, marks_ready;
  double max_grad_norm, ns_bits;
} setup;

typedef struct net {
  setup made_with;
  halay_optimizer *optimizer;
  float *memory; /* adopted weights, and adopted or borrowed gradients */
} net;

static setup plain(void) {
  return (setup){context, {HALAY_OPTIMIZER_DEFAULTS}, "adamw", .ns_bits = 32};
}

static halay_param *param_at(const net *self, size_t i) {
  return halay_optimizer_param(self->optimizer, i);
}
static size_t length_of(size_t i) {
  return (size_t)(shapes[i][0] * (shapes[i][1] ? shapes[i][1] : 1));
}
static float *own_grad(const net *self, size_t i) {
  return self->memory + (2 * i + 1) * MAX_LENGTH;
}

/* Every type holds these values exactly. */
static void fill(float *values, size_t tensor, uint64_t seed) {
  seed = seed * TENSORS + tensor;
  for (size_t i = 0; i < length_of(tensor); i++)
    values[i] = ((float)noise_below(&seed, 255) - 127) / 128;
}

static void add_tensor(const net *self, size_t i, halay_group *group) {
  const setup *given = &self->made_with;
  char name[16];
  snprintf(name, sizeof name, "tensor %zu", i);
  int ndim = shapes[i][1] ? 2 : 1;
  halay_param *param = NULL;
  if (given->adopts)
    OK(halay_optimizer_adopt(self->optimizer, name, given->dtype, shapes[i], ndim,
                             self->memory + 2 * i * MAX_LENGTH,
                             given->options.borrows_gradients ? NULL : own_grad(self, i), &param));
  else
    OK(halay_optimizer_add(self->optimizer, name, given->dtype, shapes[i], ndim, &param));
  OK(halay_param_set_group(param, group));
}

static void set_first_weights(const net *self) {
  for (size_t i = 0; i < TENSORS; i++) {
    float values[MAX_LENGTH];
    fill(values, i, 0);
    put_floats(self->optimizer, halay_param_data(param_at(self, i)), self->made_with.dtype, values,
               (int64_t)length_of(i));
  }
}

static net create(setup given) {
  net self = {given, .memory = device_floats(given.where, (size_t)2 * TENSORS * MAX_LENGTH)};
  halay_group *others = NULL;
  OK(halay_optimizer_create(given.where, "muon", &given.options, &self.optimizer));
  OK(halay_optimizer_set(self.optimizer, "max_grad_norm", given.max_grad_norm));
  OK(halay_optimizer_add_preset_group(self.optimizer, given.other, &others));
  OK(halay_optimizer_set(self.optimizer, "ns_bits", given.ns_bits));
  OK(halay_optimizer_set(self.optimizer, "lr", lr));
  for (size_t i = 0; i < TENSORS; i++) {
    add_tensor(&self, i, i < MATRICES ? halay_optimizer_group(self.optimizer, 0) : others);
    if (i == TENSORS - 1 || (i == 1 && given.commits_twice))
      OK(halay_optimizer_commit(self.optimizer));
  }
  set_first_weights(&self);
  return self;
}

static void destroy(net *self) {
  OK(halay_optimizer_destroy(self->optimizer));
  device_free(self->made_with.where, self->memory);
}

static bool is_frozen(size_t tensor, uint64_t step) { return tensor == 1 && step == 2; }

/* Each element comes from one rank alone, so the sum is the same on any number of ranks. */
static void give_gradients(const net *self, uint64_t step, float factor) {
  size_t own = (size_t)halay_rank(self->made_with.where);
  size_t count = (size_t)halay_size(self->made_with.where);
  for (size_t i = 0; i < TENSORS; i++) {
    float values[MAX_LENGTH];
    fill(values, i, step);
    for (size_t k = 0; k < length_of(i); k++) values[k] *= k % count == own ? factor : 0;
    bool borrows = self->made_with.options.borrows_gradients;
    void *grad = borrows ? own_grad(self, i) : halay_param_grad(param_at(self, i));
    put_floats(self->optimizer, grad, self->made_with.dtype, values, (int64_t)length_of(i));
    if (borrows) OK(halay_optimizer_set_gradients(self->optimizer, i, 1, (const void *[]){grad}));
    OK(halay_param_set_has_grad(param_at(self, i), !is_frozen(i, step)));
  }
  OK(halay_set_sample_weight(self->optimizer, own == 0));
  if (self->made_with.accumulates) OK(halay_accumulate(self->optimizer));
  for (size_t i = TENSORS; self->made_with.marks_ready && i-- > 0;)
    OK(halay_param_ready(param_at(self, i)));
}

static void train(const net *self, uint64_t first, uint64_t last) {
  for (uint64_t step = first; step <= last; step++) {
    give_gradients(self, step, 1);
    OK(halay_step(self->optimizer, NULL));
  }
}

static void read_weights(const net *self, size_t i, float *values) {
  int64_t length = (int64_t)length_of(i);
  if (self->made_with.dtype == HALAY_F32)
    get_floats(self->optimizer, values, halay_param_data(param_at(self, i)), HALAY_F32, length);
  else
    OK(halay_param_read_state(param_at(self, i), "master", values, length));
}

/* Also checks that the visible weights are the rounded master weights. */
static uint64_t hash_of(const net *self, size_t first, size_t end) {
  uint64_t hash = 0;
  for (size_t i = first; i < end; i++) {
    float values[MAX_LENGTH];
    float visible[MAX_LENGTH];
    halay_dtype dtype = self->made_with.dtype;
    read_weights(self, i, values);
    get_floats(self->optimizer, visible, halay_param_data(param_at(self, i)), dtype,
               (int64_t)length_of(i));
    for (size_t k = 0; k < length_of(i); k++) NEAR(visible[k], as_stored(dtype, values[k]), 0);
    hash = hash_bytes(values, length_of(i) * sizeof(float), hash);
  }
  return hash;
}

static uint64_t train_and_hash(setup given) {
  net self = create(given);
  train(&self, 1, STEPS);
  uint64_t hash = hash_of(&self, 0, TENSORS);
  destroy(&self);
  return hash;
}

/* ---- Results. */

static double clip_factor(uint64_t step, double max_grad_norm) {
  double squares = 0;
  for (size_t i = 0; i < TENSORS; i++) {
    float values[MAX_LENGTH];
    fill(values, i, step);
    for (size_t k = 0; k < length_of(i) && !is_frozen(i, step); k++)
      squares += (double)values[k] * (double)values[k];
  }
  return max_grad_norm > 0 ? max_grad_norm / sqrt(squares) : 1;
}

/* Returns the largest error of a matrix's weights, and checks its momentum. */
static double error_of(const net *self, size_t tensor) {
  static double weights[MAX_LENGTH];
  static double momentum[MAX_LENGTH];
  static double grad[MAX_LENGTH];
  float values[MAX_LENGTH];
  size_t length = length_of(tensor);
  fill(values, tensor, 0);
  for (size_t k = 0; k < length; k++) weights[k] = values[k];
  memset(momentum, 0, sizeof momentum);
  for (uint64_t step = 1; step <= STEPS; step++) {
    double factor = clip_factor(step, self->made_with.max_grad_norm);
    fill(values, tensor, step);
    for (size_t k = 0; k < length; k++) grad[k] = factor * (double)values[k];
    if (!is_frozen(tensor, step))
      muon_model_update((size_t)shapes[tensor][0], (size_t)shapes[tensor][1], lr, grad, momentum,
                        weights);
  }
  OK(halay_param_read_state(param_at(self, tensor), "m", values, (int64_t)length));
  for (size_t k = 0; k < length; k++) NEAR(values[k], momentum[k], 5e-8);
  double error = 0;
  read_weights(self, tensor, values);
  for (size_t k = 0; k < length; k++) {
    assert_true(isfinite(values[k]));
    error = fmax(error, fabs((double)values[k] - weights[k]));
  }
  return error;
}

static double largest_error(setup given) {
  net self = create(given);
  train(&self, 1, STEPS);
  double error = 0;
  for (size_t i = 0; i < MATRICES; i++) error = fmax(error, error_of(&self, i));
  assert_same_on_all_ranks(hash_of(&self, 0, TENSORS));
  destroy(&self);
  return error;
}

TEST(matrices_follow_the_formula_with_one_clip_over_all_tensors) {
  setup given = plain();
  NEAR(largest_error(given), 0, 1e-6);
  given.max_grad_norm = 20;
  NEAR(largest_error(given), 0, 1e-6);
}

/* Every GPU that has bfloat16 is faster at it. A C program on CPUs has none without MKL. */
TEST(gpus_take_bfloat16_by_default) {
  setup given = plain();
  given.ns_bits = 0;
  double error = largest_error(given);
  NEAR(error, 0, 3e-3);
  assert_int_equal(error > 1e-5,
                   job_has_gpu() && context->gpu->device->compute_capability_major >= 8);
}

TEST(no_way_of_laying_out_the_tensors_changes_a_bit) {
  static const char *const strategies[] = {"sharded", "hybrid", "replicated"};
  for (int clips = 0; clips < 2; clips++) {
    setup given = plain();
    given.max_grad_norm = 20 * clips;
    given.ns_bits = 32 * clips;
    uint64_t expected = train_and_hash(given);
    for (uint64_t trial = 0, seed = (uint64_t)clips; trial < 6; trial++) {
      given.options.strategy = strategies[trial % 3];
      given.options.bucket_bytes = trial < 3 ? 20000 : 0;
      given.options.borrows_gradients = one_in(&seed, 2);
      given.options.reproducible = one_in(&seed, 3);
      given.dtype = (halay_dtype)noise_below(&seed, 3);
      given.adopts = one_in(&seed, 2);
      given.commits_twice = one_in(&seed, 2);
      given.accumulates = !given.options.borrows_gradients && one_in(&seed, 2);
      given.marks_ready = one_in(&seed, 2);
      assert_int_equal(train_and_hash(given), expected);
    }
  }
}

TEST(threads_change_no_bit) {
  if (job_has_gpu()) skip();
  setup given = plain();
  uint64_t expected = train_and_hash(given);
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .threads = 3, .transport = "messages"},
                &given.where));
  assert_int_equal(train_and_hash(given), expected);
  OK(halay_shutdown(given.where));
}

/* The preset takes all tensors, and the hash is of those after the matrices. */
static uint64_t hash_of_other_alone(const char *preset_name) {
  net self = {plain(), .memory = device_floats(context, 1)};
  OK(halay_optimizer_create(context, preset_name, NULL, &self.optimizer));
  OK(halay_optimizer_set(self.optimizer, "lr", lr));
  for (size_t i = 0; i < TENSORS; i++)
    add_tensor(&self, i, halay_optimizer_group(self.optimizer, 0));
  OK(halay_optimizer_commit(self.optimizer));
  set_first_weights(&self);
  train(&self, 1, STEPS);
  uint64_t hash = hash_of(&self, MATRICES, TENSORS);
  destroy(&self);
  return hash;
}

TEST(algorithms_in_one_optimizer_update_as_each_would_alone) {
  static const char *const others[] = {"adamw", "lamb", "sgd"};
  uint64_t matrices[COUNT(others)];
  for (size_t i = 0; i < COUNT(others); i++) {
    setup given = plain();
    given.other = others[i];
    net self = create(given);
    train(&self, 1, STEPS);
    matrices[i] = hash_of(&self, 0, MATRICES);
    assert_int_equal(matrices[i], matrices[0]);
    assert_int_equal(hash_of(&self, MATRICES, TENSORS), hash_of_other_alone(others[i]));
    destroy(&self);
  }
}

/* ---- Sharing the work. */

static matrix_backend real_backend;
static double own_cost;

static halay_status count_cost(matrix_backend *self, const whole_matrix *matrices, size_t count,
                               void *const *scratch, stream_handle stream) {
  for (size_t i = 0; i < count; i++)
    own_cost += newton_schulz_cost((size_t)matrices[i].rows, (size_t)matrices[i].columns);
  return real_backend.orthogonalize(self, matrices, count, scratch, stream);
}

TEST(each_matrix_is_orthogonalized_once_even_if_every_rank_has_its_state) {
  setup given = plain();
  given.options.strategy = "replicated";
  net self = create(given);
  real_backend = *self.optimizer->work.matrices->backend;
  self.optimizer->work.matrices->backend->orthogonalize = count_cost;
  train(&self, 1, 1);
  double total = 0;
  double largest = 0;
  for (size_t i = 0; i < MATRICES; i++) {
    double cost = newton_schulz_cost((size_t)shapes[i][0], (size_t)shapes[i][1]);
    total += cost;
    largest = fmax(largest, cost);
  }
  assert_true(own_cost <= fmax(largest, 4 * total / (3 * ranks)));
  MPI_Allreduce(MPI_IN_PLACE, &own_cost, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  NEAR(own_cost, total, 0);
  destroy(&self);
}

/* ---- Bad gradients. */

TEST(one_loss_scale_skips_every_algorithms_tensors) {
  net self = create(plain());
  OK(halay_optimizer_set_loss_scale(
      self.optimizer,
      &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC, .scale = 2}));
  give_gradients(&self, 1, 2);
  if (rank == ranks - 1)
    put_floats(self.optimizer, halay_param_grad(param_at(&self, TENSORS - 1)), HALAY_F32,
               &(float){INFINITY}, 1);
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_step(self.optimizer, &report));
  assert_true(report.skipped);
  train(&self, 1, STEPS);
  assert_int_equal(hash_of(&self, 0, TENSORS), train_and_hash(plain()));
  destroy(&self);
}

TEST(a_huge_gradient_gives_the_same_update_and_an_infinite_one_an_error) {
  setup given = plain();
  given.other = "sgd";
  net usual = create(given);
  net huge = create(given);
  train(&usual, 1, 1);
  give_gradients(&huge, 1, 0x1p100F);
  OK(halay_step(huge.optimizer, NULL));
  assert_int_equal(hash_of(&huge, 0, MATRICES), hash_of(&usual, 0, MATRICES));
  destroy(&huge);

  give_gradients(&usual, 1, 1);
  if (rank == 0)
    put_floats(usual.optimizer, halay_param_grad(param_at(&usual, 4)), HALAY_F32,
               &(float){INFINITY}, 1);
  halay_status status = halay_step(usual.optimizer, NULL);
  FAILS(status == HALAY_OK ? halay_optimizer_destroy(usual.optimizer) : status,
        HALAY_ERROR_NOT_FINITE, "the gradient of 'tensor 4' was not finite");
  destroy(&usual);
}

TEST(a_zero_gradient_is_no_error_even_if_eps_is_0) {
  net self = create(plain());
  uint64_t before = hash_of(&self, 0, MATRICES);
  OK(halay_group_set(halay_optimizer_group(self.optimizer, 0), "eps", 0));
  OK(halay_optimizer_set(self.optimizer, "weight_decay", 0));
  give_gradients(&self, 1, 0);
  OK(halay_step(self.optimizer, NULL));
  assert_int_equal(hash_of(&self, 0, MATRICES), before);
  destroy(&self);
}

/* ---- Checkpoints. */

static halay_status load(const net *self, const char *folder) {
  halay_checkpoints *checkpoints = NULL;
  bool was_found = false;
  OK(halay_checkpoints_open(self->optimizer, folder, NULL, &checkpoints));
  return halay_checkpoints_load(checkpoints, NULL, &was_found);
}

TEST(one_checkpoint_has_both_algorithms_and_loads_on_any_number_of_ranks) {
  char folder[64];
  scratch_make(folder);
  setup given = plain();
  net self = create(given);
  halay_checkpoints *checkpoints = NULL;
  OK(halay_optimizer_set(self.optimizer, "adjust_lr", 1));
  OK(halay_optimizer_set(self.optimizer, "beta2", 0.9));
  OK(halay_checkpoints_open(self.optimizer, folder, NULL, &checkpoints));
  train(&self, 1, 1);
  OK(halay_checkpoints_save(checkpoints));
  train(&self, 2, STEPS);
  uint64_t expected = hash_of(&self, 0, TENSORS);
  destroy(&self);

  given.other = "lamb";
  self = create(given);
  FAILS(load(&self, folder), HALAY_ERROR_FILE, "'tensor 8' was saved by adamw, but has lamb now");
  destroy(&self);

  given.other = "adamw";
  given.options.strategy = "replicated";
  /* A CPU's products round differently from a GPU's. */
  if (!job_has_gpu()) given.where = context_of_first((ranks + 1) / 2);
  if (given.where) {
    self = create(given);
    OK(load(&self, folder));
    double beta2 = 0;
    OK(halay_optimizer_get(self.optimizer, "beta2", &beta2));
    NEAR(beta2, 0.9, 0);
    train(&self, 2, STEPS);
    assert_int_equal(hash_of(&self, 0, TENSORS), expected);
    destroy(&self);
  }
  if (given.where && given.where != context) OK(halay_shutdown(given.where));
  scratch_remove(folder);
}

/* ---- Refusals. */

TEST(a_tensor_that_is_no_matrix_is_refused_by_name_until_it_moves) {
  net self = create(plain());
  halay_group *matrices = halay_optimizer_group(self.optimizer, 0);
  halay_group *others = halay_optimizer_group(self.optimizer, 1);
  halay_param *kernel = NULL;
  OK(halay_optimizer_add(self.optimizer, "conv", HALAY_F32, (int64_t[]){2, 3, 4}, 3, &kernel));
  FAILS(halay_optimizer_commit(self.optimizer), HALAY_ERROR_ARGUMENT,
        "'conv' has the shape *2, 3, 4*, but Muon takes only matrices");
  OK(halay_param_set_group(kernel, others));
  OK(halay_optimizer_commit(self.optimizer));
  FAILS(halay_param_set_group(kernel, matrices), HALAY_ERROR_ARGUMENT,
        "'conv' was committed for AdamW, so it cannot move to a group of Muon");
  FAILS(halay_group_set(others, "momentum", 0.9), HALAY_ERROR_ARGUMENT, "AdamW hyperparameter");
  FAILS(halay_optimizer_set(self.optimizer, "ns_step", 5), HALAY_ERROR_ARGUMENT, "ns_steps");
  FAILS(halay_optimizer_set(self.optimizer, "ns_steps", 2.5), HALAY_ERROR_ARGUMENT, "whole number");
  FAILS(halay_optimizer_add_preset_group(self.optimizer, "moun", &others), HALAY_ERROR_ARGUMENT,
        "moun");
  destroy(&self);
}

TEST(ranks_that_differ_in_a_groups_algorithm_are_told) {
  if (ranks == 1) skip();
  halay_optimizer *optimizer = one_tensor("adamw", 4);
  halay_group *group = NULL;
  OK(halay_optimizer_add_preset_group(optimizer, rank == 0 ? "sgd" : "keras/sgd", &group));
  OK(halay_group_set(group, "lr", 1));
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_MISMATCH, "Keras's SGD in group 1");
  OK(halay_optimizer_destroy(optimizer));
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(matrices_follow_the_formula_with_one_clip_over_all_tensors),
      cmocka_unit_test(gpus_take_bfloat16_by_default),
      cmocka_unit_test(no_way_of_laying_out_the_tensors_changes_a_bit),
      cmocka_unit_test(threads_change_no_bit),
      cmocka_unit_test(algorithms_in_one_optimizer_update_as_each_would_alone),
      cmocka_unit_test(each_matrix_is_orthogonalized_once_even_if_every_rank_has_its_state),
      cmocka_unit_test(one_loss_scale_skips_every_algorithms_tensors),
      cmocka_unit_test(a_huge_gradient_gives_the_same_update_and_an_infinite_one_an_error),
      cmocka_unit_test(a_zero_gradient_is_no_error_even_if_eps_is_0),
      cmocka_unit_test(one_checkpoint_has_both_algorithms_and_loads_on_any_number_of_ranks),
      cmocka_unit_test(a_tensor_that_is_no_matrix_is_refused_by_name_until_it_moves),
      cmocka_unit_test(ranks_that_differ_in_a_groups_algorithm_are_told)};
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
