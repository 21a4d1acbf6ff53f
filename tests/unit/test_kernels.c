/* Checks the kernels' orders of summation and their rounding against independent calculations. */
#include "tests/support/check.h"
#include "tests/support/one_tensor.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

static one_tensor fixture;

static void with_each_backend(void (*test)(backend *kernels)) {
  for (kernel_choice choice = KERNELS_REFERENCE; choice < KERNEL_CHOICES; choice++) {
    backend *kernels = NULL;
    if (cpu_backend_create(choice, 1, &kernels) != HALAY_OK) {
      assert_int_not_equal(choice, KERNELS_REFERENCE);
      print_message("  skipped: %s\n", halay_last_error());
      continue;
    }
    test(kernels);
    kernels->destroy(kernels);
  }
}

static void expect_pairwise_tree(backend *kernels) {
  enum { LENGTH = 100 };
  for (int sources = 1; sources <= MAX_SOURCES; sources++) {
    one_tensor_reset(&fixture, LENGTH, sources, 1);
    float expected[LENGTH];
    for (size_t i = 0; i < LENGTH; i++) {
      float terms[MAX_SOURCES] = {fixture.grad[i]};
      for (int s = 1; s < sources; s++) terms[s] = fixture.arrays[ARRAY_SOURCES + s][i];
      for (int gap = 1; gap < sources; gap *= 2)
        for (int s = 0; s + gap < sources; s += 2 * gap) terms[s] += terms[s + gap];
      expected[i] = terms[0];
    }
    fixture.args.destination_count = MAX_DESTINATIONS;
    one_tensor_run(&fixture, kernels, KERNEL_SUM);
    assert_memory_equal(fixture.grad, expected, sizeof expected);
    for (int i = 0; i < MAX_DESTINATIONS; i++)
      assert_memory_equal(fixture.destinations[i], expected, sizeof expected);
  }
}

static void expect_accumulator_order(backend *kernels) {
  for (size_t length = 1; length <= BLOCK_LENGTH; length += 89) {
    one_tensor_reset(&fixture, length, 1, length);
    float accumulators[NORM_ACCUMULATORS] = {0};
    for (size_t i = 0; i < length; i++)
      accumulators[i % NORM_ACCUMULATORS] =
          fmaf(fixture.grad[i], fixture.grad[i], accumulators[i % NORM_ACCUMULATORS]);
    for (int half = NORM_ACCUMULATORS / 2; half > 0; half /= 2)
      for (int i = 0; i < half; i++) accumulators[i] += accumulators[i + half];
    one_tensor_run(&fixture, kernels, KERNEL_SUM_NORM);
    NEAR(fixture.norms[0].direction, accumulators[0], 0);
  }
}

static void expect_half_rounding(backend *kernels) {
  static const float pairs[][2] = {
      {0x1.002p0F, 1},         {0x1.006p0F, 0x1.008p0F}, {0x1.00201p0F, 0x1.004p0F}, {65519, 65504},
      {65520, INFINITY},       {-65520, -INFINITY},      {0x1p-24F, 0x1p-24F},       {0x1p-25F, 0},
      {0x1.01p-25F, 0x1p-24F}, {0x1.8p-24F, 0x1p-23F},   {0x1.ffcp-15F, 0x1p-14F},   {NAN, NAN}};
  one_tensor_reset(&fixture, COUNT(pairs), 1, 0);
  fixture.coefficients.apply_fp16 = true;
  fixture.update.adapted_lr = -1;
  for (size_t i = 0; i < COUNT(pairs); i++) {
    fixture.w[i] = 0;
    fixture.grad[i] = pairs[i][0];
  }
  one_tensor_run(&fixture, kernels, KERNEL_APPLY_DIRECTION);
  for (size_t i = 0; i < COUNT(pairs); i++) NEAR(fixture.w[i], pairs[i][1], 0);
}

static void expect_weights_to_copy_the_masters(backend *kernels) {
  enum { LENGTH = BLOCK_LENGTH + 5 };
  static float expected[LENGTH];
  one_tensor_reset(&fixture, LENGTH, 1, 0);
  fixture.coefficients = (kernel_coefficients){.m_gain = 1, .lr = 1};
  fixture.tensor.master = fixture.arrays[ARRAY_MASTER];
  float past_the_end = fixture.w[LENGTH];
  for (size_t i = 0; i < LENGTH; i++) expected[i] = fixture.tensor.master[i] - fixture.grad[i];
  one_tensor_run(&fixture, kernels, KERNEL_SGD);
  assert_memory_equal(fixture.tensor.master, expected, sizeof expected);
  assert_memory_equal(fixture.w, expected, sizeof expected);
  NEAR(fixture.w[LENGTH], past_the_end, 0);
}

static void expect_scratch_to_keep_the_gradient(backend *kernels) {
  static one_tensor without;
  for (int has_scratch = 0; has_scratch < 2; has_scratch++) {
    one_tensor *one = has_scratch ? &fixture : &without;
    one_tensor_reset(one, BLOCK_LENGTH + 5, 2, 0);
    one->coefficients = (kernel_coefficients){
        .m_gain = 1, .v_gain = 1, .m_debias = 1, .eps = 1, .lr = 1, .max_ratio = 1};
    one->tensor.scratch = has_scratch ? one->arrays[ARRAY_SCRATCH] : NULL;
    one->args.may_fuse_apply = true;
    float first_grad = one->grad[0];
    one_tensor_run(one, kernels, KERNEL_LAMB);
    assert_int_equal(one->grad[0] == first_grad, has_scratch);
  }
  assert_memory_equal(fixture.arrays[ARRAY_W], without.arrays[ARRAY_W],
                      sizeof fixture.arrays[ARRAY_W]);
}

static void expect_skips_only_if_not_finite(backend *kernels) {
  static const float values[] = {1, 3e38F, INFINITY, -INFINITY, NAN};
  for (size_t i = 0; i < COUNT(values); i++) {
    one_tensor_reset(&fixture, BLOCK_LENGTH + 5, 1, 0);
    fixture.coefficients = (kernel_coefficients){.m_gain = 1, .lr = 1};
    fixture.args.limits.max_grad_norm = INFINITY;
    fixture.args.limits.may_skip = true;
    fixture.grad[BLOCK_LENGTH + 4] = values[i];
    float expected = isfinite(values[i]) ? fixture.w[0] - fixture.grad[0] : fixture.w[0];
    one_tensor_run(&fixture, kernels, KERNEL_SUM_NORM);
    one_tensor_run(&fixture, kernels, KERNEL_CLIP);
    one_tensor_run(&fixture, kernels, KERNEL_SGD);
    assert_int_equal(fixture.scalars.skips, !isfinite(values[i]));
    NEAR(fixture.w[0], expected, 0);
  }
}

TEST(a_huge_gradient_is_applied_but_an_infinite_one_can_be_skipped) {
  with_each_backend(expect_skips_only_if_not_finite);
}
TEST(a_tensor_with_scratch_keeps_its_gradient) {
  with_each_backend(expect_scratch_to_keep_the_gradient);
}
TEST(sources_are_summed_as_a_pairwise_tree) { with_each_backend(expect_pairwise_tree); }
TEST(norms_are_summed_in_interleaved_accumulators) { with_each_backend(expect_accumulator_order); }
TEST(apply_fp16_rounds_to_the_nearest_even_half) { with_each_backend(expect_half_rounding); }
TEST(weights_are_a_copy_of_the_updated_master_weights) {
  with_each_backend(expect_weights_to_copy_the_masters);
}

TEST(subnormals_survive_a_host_program_that_flushes_them) {
#if defined(__x86_64__)
  enum { FLUSH_INPUTS_AND_RESULTS = 0x8040 };
  backend *kernels = NULL;
  OK(cpu_backend_create(KERNELS_AUTO, 1, &kernels));
  one_tensor_reset(&fixture, 1, 2, 0);
  fixture.grad[0] = fixture.arrays[ARRAY_SOURCES + 1][0] = 0x1p-140F;
  unsigned usual = _mm_getcsr();
  _mm_setcsr(usual | FLUSH_INPUTS_AND_RESULTS);
  one_tensor_run(&fixture, kernels, KERNEL_SUM);
  unsigned afterwards = _mm_getcsr();
  _mm_setcsr(usual);
  NEAR(fixture.grad[0], 0x1p-139F, 0);
  assert_int_equal(afterwards, usual | FLUSH_INPUTS_AND_RESULTS);
  kernels->destroy(kernels);
#else
  print_message("  this test sets x86's control register\n");
  skip();
#endif
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(sources_are_summed_as_a_pairwise_tree),
      cmocka_unit_test(norms_are_summed_in_interleaved_accumulators),
      cmocka_unit_test(apply_fp16_rounds_to_the_nearest_even_half),
      cmocka_unit_test(weights_are_a_copy_of_the_updated_master_weights),
      cmocka_unit_test(a_huge_gradient_is_applied_but_an_infinite_one_can_be_skipped),
      cmocka_unit_test(a_tensor_with_scratch_keeps_its_gradient),
      cmocka_unit_test(subnormals_survive_a_host_program_that_flushes_them),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
