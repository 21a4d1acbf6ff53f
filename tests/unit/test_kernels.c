/* The orders of summation and the roundings that the kernels promise, against hand-made oracles. */
#include "tests/support/check.h"
#include "tests/support/kernel_rig.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

static kernel_rig rig;

static void with_each_backend(void (*test)(backend *runner)) {
  for (kernel_choice choice = KERNELS_REFERENCE; choice < KERNEL_CHOICES; choice++) {
    backend *runner = NULL;
    if (cpu_backend_create(choice, 1, &runner) != HALAY_OK) {
      assert_int_not_equal(choice, KERNELS_REFERENCE);
      print_message("  skipped: %s\n", halay_last_error());
      continue;
    }
    test(runner);
    runner->destroy(runner);
  }
}

static void expect_pairwise_tree(backend *runner) {
  enum { LENGTH = 100 };
  for (int sources = 1; sources <= RIG_SOURCES; sources++) {
    rig_reset(&rig, LENGTH, sources, 1);
    float expected[LENGTH];
    for (size_t i = 0; i < LENGTH; i++) {
      float terms[RIG_SOURCES] = {rig.grad[i]};
      for (int s = 1; s < sources; s++) terms[s] = rig.rows[ROW_SOURCES + s][i];
      for (int gap = 1; gap < sources; gap *= 2)
        for (int s = 0; s + gap < sources; s += 2 * gap) terms[s] += terms[s + gap];
      expected[i] = terms[0];
    }
    rig.args.destination_count = RIG_DESTINATIONS;
    rig_run(&rig, runner, KERNEL_SUM);
    assert_memory_equal(rig.grad, expected, sizeof expected);
    for (int i = 0; i < RIG_DESTINATIONS; i++)
      assert_memory_equal(rig.destinations[i], expected, sizeof expected);
  }
}

static void expect_lane_order(backend *runner) {
  for (size_t length = 1; length <= BLOCK_LENGTH; length += 89) {
    rig_reset(&rig, length, 1, length);
    float lanes[NORM_LANES] = {0};
    for (size_t i = 0; i < length; i++)
      lanes[i % NORM_LANES] = fmaf(rig.grad[i], rig.grad[i], lanes[i % NORM_LANES]);
    for (int half = NORM_LANES / 2; half > 0; half /= 2)
      for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    rig_run(&rig, runner, KERNEL_SUM_NORM);
    NEAR(rig.norms[0].direction, lanes[0], 0);
  }
}

static void expect_half_rounding(backend *runner) {
  static const float pairs[][2] = {
      {0x1.002p0F, 1},         {0x1.006p0F, 0x1.008p0F}, {0x1.00201p0F, 0x1.004p0F}, {65519, 65504},
      {65520, INFINITY},       {-65520, -INFINITY},      {0x1p-24F, 0x1p-24F},       {0x1p-25F, 0},
      {0x1.01p-25F, 0x1p-24F}, {0x1.8p-24F, 0x1p-23F},   {0x1.ffcp-15F, 0x1p-14F},   {NAN, NAN}};
  rig_reset(&rig, COUNT(pairs), 1, 0);
  rig.rule.apply_fp16 = true;
  rig.update.adapted_lr = -1;
  for (size_t i = 0; i < COUNT(pairs); i++) {
    rig.w[i] = 0;
    rig.grad[i] = pairs[i][0];
  }
  rig_run(&rig, runner, KERNEL_APPLY_DIRECTION);
  for (size_t i = 0; i < COUNT(pairs); i++) NEAR(rig.w[i], pairs[i][1], 0);
}

static void expect_master_weights_to_lead(backend *runner) {
  enum { LENGTH = BLOCK_LENGTH + 5 };
  static float expected[LENGTH];
  rig_reset(&rig, LENGTH, 1, 0);
  rig.rule = (kernel_coefficients){.m_gain = 1, .lr = 1};
  rig.tensor.master = rig.rows[ROW_MASTER];
  float past_the_end = rig.w[LENGTH];
  for (size_t i = 0; i < LENGTH; i++) expected[i] = rig.tensor.master[i] - rig.grad[i];
  rig_run(&rig, runner, KERNEL_SGD);
  assert_memory_equal(rig.tensor.master, expected, sizeof expected);
  assert_memory_equal(rig.w, expected, sizeof expected);
  NEAR(rig.w[LENGTH], past_the_end, 0);
}

static void expect_scratch_to_spare_the_gradient(backend *runner) {
  static kernel_rig without;
  for (int spares = 0; spares < 2; spares++) {
    kernel_rig *one = spares ? &rig : &without;
    rig_reset(one, BLOCK_LENGTH + 5, 2, 0);
    one->rule = (kernel_coefficients){
        .m_gain = 1, .v_gain = 1, .m_debias = 1, .eps = 1, .lr = 1, .max_ratio = 1};
    one->tensor.scratch = spares ? one->rows[ROW_SCRATCH] : NULL;
    one->args.may_finish = true;
    float first_grad = one->grad[0];
    rig_run(one, runner, KERNEL_LAMB);
    assert_int_equal(one->grad[0] == first_grad, spares);
  }
  assert_memory_equal(rig.rows[ROW_W], without.rows[ROW_W], sizeof rig.rows[ROW_W]);
}

static void expect_skips_only_if_not_finite(backend *runner) {
  static const float values[] = {1, 3e38F, INFINITY, -INFINITY, NAN};
  for (size_t i = 0; i < COUNT(values); i++) {
    rig_reset(&rig, BLOCK_LENGTH + 5, 1, 0);
    rig.rule = (kernel_coefficients){.m_gain = 1, .lr = 1};
    rig.args.max_grad_norm = INFINITY;
    rig.args.has_dynamic_scale = true;
    rig.grad[BLOCK_LENGTH + 4] = values[i];
    float expected = isfinite(values[i]) ? rig.w[0] - rig.grad[0] : rig.w[0];
    rig_run(&rig, runner, KERNEL_SUM_NORM);
    rig_run(&rig, runner, KERNEL_CLIP);
    rig_run(&rig, runner, KERNEL_SGD);
    assert_int_equal(rig.scalars.skips, !isfinite(values[i]));
    NEAR(rig.w[0], expected, 0);
  }
}

TEST(a_huge_gradient_is_applied_but_an_infinite_one_can_be_skipped) {
  with_each_backend(expect_skips_only_if_not_finite);
}
TEST(scratch_stands_in_for_the_gradient) {
  with_each_backend(expect_scratch_to_spare_the_gradient);
}
TEST(sources_are_summed_as_a_pairwise_tree) { with_each_backend(expect_pairwise_tree); }
TEST(norms_are_summed_by_lanes) { with_each_backend(expect_lane_order); }
TEST(apply_fp16_rounds_to_the_nearest_even_half) { with_each_backend(expect_half_rounding); }
TEST(weights_follow_the_master_copy) { with_each_backend(expect_master_weights_to_lead); }

TEST(subnormals_survive_a_host_program_that_flushes_them) {
#if defined(__x86_64__)
  enum { FLUSH_INPUTS_AND_RESULTS = 0x8040 };
  backend *runner = NULL;
  OK(cpu_backend_create(KERNELS_AUTO, 1, &runner));
  rig_reset(&rig, 1, 2, 0);
  rig.grad[0] = rig.rows[ROW_SOURCES + 1][0] = 0x1p-140F;
  unsigned usual = _mm_getcsr();
  _mm_setcsr(usual | FLUSH_INPUTS_AND_RESULTS);
  rig_run(&rig, runner, KERNEL_SUM);
  unsigned afterwards = _mm_getcsr();
  _mm_setcsr(usual);
  NEAR(rig.grad[0], 0x1p-139F, 0);
  assert_int_equal(afterwards, usual | FLUSH_INPUTS_AND_RESULTS);
  runner->destroy(runner);
#else
  print_message("  this test sets x86's control register\n");
  skip();
#endif
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(sources_are_summed_as_a_pairwise_tree),
      cmocka_unit_test(norms_are_summed_by_lanes),
      cmocka_unit_test(apply_fp16_rounds_to_the_nearest_even_half),
      cmocka_unit_test(weights_follow_the_master_copy),
      cmocka_unit_test(a_huge_gradient_is_applied_but_an_infinite_one_can_be_skipped),
      cmocka_unit_test(scratch_stands_in_for_the_gradient),
      cmocka_unit_test(subnormals_survive_a_host_program_that_flushes_them),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
