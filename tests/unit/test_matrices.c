/* How matrices are assigned to ranks, and how a BLAS is found. */
#include "kernels/cpu/cblas_library.h"
#include "runtime/sharding/matrix_plan.h"
#include "tests/support/check.h"
#include "tests/support/noise.h"
#include "tests/support/wrap.h"

#include <dlfcn.h>

enum { MAX_MATRICES = 8, MAX_RANKS = 3 };

/* Tries every assignment of the matrices from `next` on. */
/* NOLINTNEXTLINE(misc-no-recursion): at most MAX_MATRICES deep */
static double best_load(const planned_matrix *next, size_t count, double *loads, int ranks) {
  double result = count > 0 ? (double)INFINITY : 0;
  for (int rank = 0; rank < ranks; rank++) {
    double before = loads[rank];
    loads[rank] += count > 0 ? next->cost : 0;
    result = count > 0 ? fmin(result, best_load(next + 1, count - 1, loads, ranks))
                       : fmax(result, loads[rank]);
    loads[rank] = before;
  }
  return result;
}

TEST(every_matrix_has_one_rank_and_no_rank_has_a_third_more_than_the_best) {
  for (uint64_t trial = 0, seed = 0; trial < 300; trial++) {
    size_t count = noise_below(&seed, MAX_MATRICES + 1);
    int ranks = 1 + (int)noise_below(&seed, MAX_RANKS);
    planned_matrix matrices[MAX_MATRICES];
    size_t cuts[MAX_RANKS + 1];
    for (size_t i = 0; i < count; i++)
      matrices[i] = (planned_matrix){i, .cost = pow(3, (double)noise_below(&seed, 4))};
    double best = best_load(matrices, count, (double[MAX_RANKS]){0}, ranks);
    OK(matrix_plan_make(matrices, count, ranks, cuts));
    unsigned seen = 0;
    for (int rank = 0; rank < ranks; rank++) {
      double load = 0;
      for (size_t i = cuts[rank]; i < cuts[rank + 1]; i++) {
        assert_int_equal(matrices[i].rank, rank);
        load += matrices[i].cost;
        seen |= 1U << matrices[i].tensor;
      }
      assert_true(3 * load <= 4 * best);
    }
    assert_int_equal(seen, (1U << count) - 1);
  }
}

static const char *hidden_libraries; /* those with this text in their names cannot be loaded */

WRAP(void *, dlopen, (const char *name, int flags)) {
  return strstr(name, hidden_libraries) ? NULL : __real_dlopen(name, flags);
}

TEST(a_missing_blas_is_named_with_its_package) {
  cblas_library cblas;
  hidden_libraries = "lib";
  FAILS(cblas_library_load(&cblas), HALAY_ERROR_UNSUPPORTED, "no CBLAS*libopenblas0");
}

TEST(another_blas_serves_without_openblas) {
  cblas_library cblas;
  hidden_libraries = "openblas";
  OK(cblas_library_load(&cblas));
  float product = 0;
  cblas.sgemm(CBLAS_ROW_MAJOR, CBLAS_NO_TRANS, CBLAS_TRANS, 1, 1, 2, 1, (float[]){2, 3}, 2,
              (float[]){5, 7}, 2, 0, &product, 1);
  NEAR(product, 31, 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_matrix_has_one_rank_and_no_rank_has_a_third_more_than_the_best),
      cmocka_unit_test(a_missing_blas_is_named_with_its_package),
      cmocka_unit_test(another_blas_serves_without_openblas)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
