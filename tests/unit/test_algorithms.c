/* Each descriptor must fit its row in the table of optimizers, since the kernels trust the row. */
#include "runtime/optimizers/algorithm.h"
#include "tests/support/check.h"

static void expect_fit(const preset *presets, kernel_op op) {
  for (const preset *one = presets; one->name; one++) {
    const preset *found = NULL;
    OK(preset_find(one->name, &found));
    assert_ptr_equal(found, one);
    const algorithm_descriptor *algorithm = one->algorithm;
    assert_int_equal(first_kernel(algorithm), op);
    assert_true(updates_weights(algorithm->phases[algorithm->phase_count - 1].op));
    assert_int_equal(algorithm->phases[1].kind == NORM_PHASE, has_trust_ratios(op));
    assert_int_equal(algorithm->phases[1].kind == MATRIX_PHASE, takes_matrices(algorithm));
    assert_int_equal(algorithm->state_slots[SLOT_M] != NULL,
                     has_trait(op, USES_M | USES_M_WITH_MOMENTUM));
    assert_int_equal(algorithm->state_slots[SLOT_V] != NULL, uses_v(op));
  }
}

#define DECLARE_PRESETS(name, op, traits) extern const preset name##_presets[];
#define EXPECT_FIT(name, op, traits) expect_fit(name##_presets, op);

FOR_EACH_OPTIMIZER(DECLARE_PRESETS)

TEST(every_preset_is_found_and_has_its_rows_kernel_and_state) { FOR_EACH_OPTIMIZER(EXPECT_FIT) }

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_preset_is_found_and_has_its_rows_kernel_and_state)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
