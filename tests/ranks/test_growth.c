/* The cost of idle process sets and of earlier commits, counted in calls. Needs two ranks. */
#include "collectives/engine/process_set.h"
#include "core/containers/hash.h"
#include "runtime/model/params.h"
#include "runtime/model/shapes.h"
#include "runtime/optimizer.h"
#include "tests/support/job.h"

#include <stdio.h>

enum { MANY = 100 };

static size_t polls_of_whole_set, polls_of_subsets, shapes_described;

/* These are thread-local, so that the engine thread's allocations neither count nor fail. */
static _Thread_local struct work {
  size_t bytes_allocated, tensors_measured, hashes, numberings;
} work;
static _Thread_local int allocations_until_failure; /* 0 for never */

static bool may_allocate(size_t bytes) {
  work.bytes_allocated += bytes;
  return allocations_until_failure == 0 || --allocations_until_failure > 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(process_set_is_idle) __real_process_set_is_idle, __wrap_process_set_is_idle;
__typeof__(shape_text) __real_shape_text, __wrap_shape_text;
__typeof__(param_bytes) __real_param_bytes, __wrap_param_bytes;
__typeof__(hash_bytes) __real_hash_bytes, __wrap_hash_bytes;
__typeof__(plan_assign_norm_indices) __real_plan_assign_norm_indices,
    __wrap_plan_assign_norm_indices;
void *__real_malloc(size_t bytes), *__wrap_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes), *__wrap_calloc(size_t count, size_t bytes);
void *__real_realloc(void *block, size_t bytes), *__wrap_realloc(void *block, size_t bytes);

bool __wrap_process_set_is_idle(const process_set *self) {
  ++*(self->number == 0 ? &polls_of_whole_set : &polls_of_subsets);
  return __real_process_set_is_idle(self);
}

const char *__wrap_shape_text(const int64_t *shape, int ndim, char text[SHAPE_TEXT_BYTES]) {
  shapes_described++;
  return __real_shape_text(shape, ndim, text);
}

size_t __wrap_param_bytes(const halay_param *param) {
  work.tensors_measured++;
  return __real_param_bytes(param);
}

uint64_t __wrap_hash_bytes(const void *data, size_t bytes, uint64_t seed) {
  work.hashes++;
  return __real_hash_bytes(data, bytes, seed);
}

void __wrap_plan_assign_norm_indices(plan *self) {
  work.numberings++;
  __real_plan_assign_norm_indices(self);
}

void *__wrap_malloc(size_t bytes) { return may_allocate(bytes) ? __real_malloc(bytes) : NULL; }

void *__wrap_calloc(size_t count, size_t bytes) {
  return may_allocate(count * bytes) ? __real_calloc(count, bytes) : NULL;
}

void *__wrap_realloc(void *block, size_t bytes) {
  return may_allocate(bytes) ? __real_realloc(block, bytes) : NULL;
}
/* NOLINTEND(bugprone-reserved-identifier) */

TEST(an_allreduce_polls_at_most_one_idle_process_set_at_a_time) {
  halay_process_set *sets[MANY];
  halay_op op = {HALAY_OP_DEFAULTS, .kind = HALAY_BARRIER, .name = "used once"};
  for (int i = 0; i < MANY; i++) {
    OK(halay_process_set_add(context, (int[]){0, 1}, 2, &sets[i]));
    op.process_set = sets[i];
    OK(halay_run(context, &op, 1));
  }
  OK(halay_barrier(context, "settled"));
  polls_of_whole_set = polls_of_subsets = 0;
  OK(halay_allreduce(context, "sum", (float[]){1}, 1, HALAY_F32, HALAY_SUM));
  assert_in_range(polls_of_subsets, 0, polls_of_whole_set);
  for (int i = 0; i < MANY; i++) OK(halay_process_set_remove(sets[i]));
}

static halay_status adopt_and_commit(halay_optimizer *optimizer, int number, float *memory) {
  char name[16];
  snprintf(name, sizeof name, "t%d", number);
  OK(halay_optimizer_adopt(optimizer, name, HALAY_F32, (int64_t[]){2}, 1, memory, memory + 2,
                           NULL));
  return halay_optimizer_commit(optimizer);
}

TEST(a_commit_compares_only_its_new_tensors) {
  static float memory[MANY + 1][4];
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, "sgd", NULL, &optimizer));
  shapes_described = 0;
  for (int i = 0; i < MANY; i++) OK(adopt_and_commit(optimizer, i, memory[i]));
  assert_int_equal(shapes_described, MANY);

  FAILS(adopt_and_commit(optimizer, MANY, &memory[MANY - 1][3]), HALAY_ERROR_ARGUMENT,
        "the gradient of 't99' overlaps the data of 't100'");
  OK(halay_optimizer_roll_back(optimizer));
  FAILS(adopt_and_commit(optimizer, MANY + rank, memory[MANY]), HALAY_ERROR_MISMATCH,
        "rank 0 has adopted tensor 't100' * but rank 1 has adopted tensor 't101'");
  OK(halay_optimizer_destroy(optimizer));
}

static struct work work_of_commits_and_steps(int commits) {
  float *memory = zeros((size_t)commits * 4, sizeof *memory);
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, "lamb", NULL, &optimizer));
  work = (struct work){0};
  for (int i = 0; i < commits; i++) OK(adopt_and_commit(optimizer, i, memory + 4 * (size_t)i));
  for (int i = 0; i < 2; i++) OK(halay_step(optimizer, NULL));
  struct work done = work;
  OK(halay_optimizer_destroy(optimizer));
  free(memory);
  return done;
}

TEST(four_times_the_commits_take_about_four_times_the_work) {
  struct work few = work_of_commits_and_steps(MANY);
  struct work many = work_of_commits_and_steps(4 * MANY);
  assert_in_range(many.bytes_allocated, 1, 5 * few.bytes_allocated);
  assert_in_range(many.tensors_measured, 1, 5 * few.tensors_measured);
  assert_in_range(many.hashes, 1, 5 * few.hashes);
  assert_int_equal(many.numberings, 1);
}

enum { ROUNDS = 9, LENGTH = 5000 };

static void step_with_gradients(halay_optimizer *optimizer) {
  for (size_t i = 0; i < halay_optimizer_param_count(optimizer); i++) {
    float *grad = halay_param_grad(halay_optimizer_param(optimizer, i));
    for (size_t at = 0; at < LENGTH; at++) grad[at] = (float)((at + i) % 7) + (float)rank;
  }
  OK(halay_step(optimizer, NULL));
}

static void adopt_round(halay_optimizer *optimizer, int round, float *memory) {
  char name[16];
  snprintf(name, sizeof name, "t%d", round);
  memory += (size_t)round * 2 * LENGTH;
  OK(halay_optimizer_adopt(optimizer, name, HALAY_F32, (int64_t[]){LENGTH}, 1, memory,
                           memory + LENGTH, NULL));
}

TEST(a_commit_that_runs_out_of_memory_anywhere_changes_nothing) {
  static float baseline_memory[ROUNDS * 2 * LENGTH];
  static float faulty_memory[ROUNDS * 2 * LENGTH];
  halay_optimizer *baseline = NULL;
  halay_optimizer *faulty = NULL;
  OK(halay_optimizer_create(context, "timm/lamb", NULL, &baseline));
  OK(halay_optimizer_create(context, "timm/lamb", NULL, &faulty));
  for (int round = 0; round < ROUNDS; round++) {
    int attempt = 1;
    for (;; attempt++) {
      adopt_round(faulty, round, faulty_memory);
      allocations_until_failure = rank == round % 2 ? attempt : 0;
      halay_status status = halay_optimizer_commit(faulty);
      allocations_until_failure = 0;
      if (status == HALAY_OK) break;
      OK(halay_optimizer_roll_back(faulty));
      if (round == 0) continue;
      step_with_gradients(faulty);
      step_with_gradients(baseline);
    }
    assert_true(attempt > 1);
    adopt_round(baseline, round, baseline_memory);
    OK(halay_optimizer_commit(baseline));
  }
  step_with_gradients(faulty);
  step_with_gradients(baseline);
  for (size_t at = 0; at < COUNT(baseline_memory); at += (size_t)2 * LENGTH)
    assert_memory_equal(baseline_memory + at, faulty_memory + at, LENGTH * sizeof(float));
  OK(halay_optimizer_destroy(baseline));
  OK(halay_optimizer_destroy(faulty));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(an_allreduce_polls_at_most_one_idle_process_set_at_a_time),
      cmocka_unit_test(a_commit_compares_only_its_new_tensors),
      cmocka_unit_test(four_times_the_commits_take_about_four_times_the_work),
      cmocka_unit_test(a_commit_that_runs_out_of_memory_anywhere_changes_nothing),
  };
  return run_job(tests, COUNT(tests));
}
