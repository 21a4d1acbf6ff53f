/* What idle process sets and earlier commits cost, counted in calls. Needs two ranks. */
#include "collectives/engine/team.h"
#include "runtime/shapes.h"
#include "tests/support/job.h"

#include <stdio.h>

enum { MANY = 100 };

static size_t polls_of_whole_set, polls_of_subsets, shapes_described, items_sorted;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(team_negotiate) __real_team_negotiate, __wrap_team_negotiate;
__typeof__(shape_text) __real_shape_text, __wrap_shape_text;
void __real_qsort(void *items, size_t count, size_t bytes, __compar_fn_t compare);
void __wrap_qsort(void *items, size_t count, size_t bytes, __compar_fn_t compare);

halay_status __wrap_team_negotiate(team *self, bool *moved) {
  ++*(self->number == 0 ? &polls_of_whole_set : &polls_of_subsets);
  return __real_team_negotiate(self, moved);
}

const char *__wrap_shape_text(const int64_t *shape, int ndim, char text[SHAPE_TEXT_BYTES]) {
  shapes_described++;
  return __real_shape_text(shape, ndim, text);
}

void __wrap_qsort(void *items, size_t count, size_t bytes, __compar_fn_t compare) {
  items_sorted += count;
  __real_qsort(items, count, bytes, compare);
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

TEST(a_commit_compares_and_sorts_only_its_new_tensors) {
  static float memory[MANY + 1][4];
  halay_optimizer *optimizer = NULL;
  OK(halay_optimizer_create(context, "sgd", NULL, &optimizer));
  shapes_described = items_sorted = 0;
  for (int i = 0; i < MANY; i++) OK(adopt_and_commit(optimizer, i, memory[i]));
  assert_int_equal(shapes_described, MANY);
  assert_int_equal(items_sorted, 2 * MANY);

  FAILS(adopt_and_commit(optimizer, MANY, &memory[MANY - 1][3]), HALAY_ERROR_ARGUMENT,
        "the gradient of 't99' overlaps the data of 't100'");
  OK(halay_optimizer_roll_back(optimizer));
  FAILS(adopt_and_commit(optimizer, MANY + rank, memory[MANY]), HALAY_ERROR_MISMATCH,
        "rank 0 has adopted tensor 't100' * but rank 1 has adopted tensor 't101'");
  OK(halay_optimizer_destroy(optimizer));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(an_allreduce_polls_at_most_one_idle_process_set_at_a_time),
      cmocka_unit_test(a_commit_compares_and_sorts_only_its_new_tensors),
  };
  return run_job(tests, COUNT(tests));
}
