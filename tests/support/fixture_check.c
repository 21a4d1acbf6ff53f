#include "tests/support/kernel_case.h"

#include "kernels/ops.h"
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void launch(backend *kernels, const kernel_args *args) {
  if (kernels->launch(kernels, args, NULL) == HALAY_OK) return;
  printf("failed: %s\n", halay_last_error());
  exit(EXIT_FAILURE);
}

void kernel_case_run(backend *kernels, kernel_args args) {
  static const kernel_op after_norms[] = {KERNEL_CLIP, KERNEL_ADAMW};
  static const kernel_op after_direction[] = {KERNEL_TRUST_RATIOS, KERNEL_APPLY_DIRECTION};
  launch(kernels, &args);
  if (args.op != KERNEL_SUM_NORM && !writes_direction(args.op)) return;
  const kernel_op *following = args.op == KERNEL_SUM_NORM ? after_norms : after_direction;
  if (!args.discards_sum) args.source_count = 0;
  args.wants_statistics = false;
  for (int i = 0; i < 2; i++) {
    args.op = following[i];
    launch(kernels, &args);
  }
}

/* Processors differ in which NaN they make. */
static void expect_same(const kernel_case *one, const char *what, size_t index, double want,
                        double got) {
  if (isnan(want) ? isnan(got) : want == got && !signbit(want) == !signbit(got)) return;
  printf("failed: in case %" PRIu64 " (operation %d), %s %zu should be %a, but is %a\n", one->seed,
         (int)one->args.op, what, index, want, got);
  exit(EXIT_FAILURE);
}

/* The plain run has float32 weights, so it cannot itself find one that overflows float16. */
static step_and_tensor expected_in_weights(const kernel_case *one, const case_tables *plain) {
  step_and_tensor in_weights = plain->scalars.non_finite.in_weights;
  bool updates = optimizes(one->args.op) || one->args.op == KERNEL_SUM_NORM;
  for (uint32_t i = 0; updates && one->args.tensor_type == HALAY_F16 && i < one->tensor_count;
       i++) {
    const float *weights = plain->tensors[i].weights;
    step_and_tensor own = pack_step_and_tensor(plain->scalars.step, i);
    for (size_t k = 0; k < one->lengths[i]; k++)
      if (isfinite(weights[k]) && fabsf(weights[k]) >= 65520 && own > in_weights) in_weights = own;
  }
  return in_weights;
}

void kernel_case_compare(const kernel_case *one, const case_tables *plain,
                         const case_tables *typed) {
  for (size_t i = 0; i < CASE_BLOCKS; i++) {
    expect_same(one, "the weights' norm", i, plain->norms[i].weights, typed->norms[i].weights);
    expect_same(one, "the direction's norm", i, plain->norms[i].direction,
                typed->norms[i].direction);
    const kernel_statistics *want = &plain->statistics[i];
    const kernel_statistics *got = &typed->statistics[i];
    expect_same(one, "the measured gradient", i, want->gradient, got->gradient);
    expect_same(one, "the measured weights", i, want->weights, got->weights);
    expect_same(one, "the count of non-finite elements", i, want->non_finite, got->non_finite);
  }
  for (size_t i = 0; i < CASE_TENSORS; i++)
    expect_same(one, "rate", i, plain->updates[i].adapted_lr, typed->updates[i].adapted_lr);
  expect_same(one, "the gradient's norm", 0, plain->scalars.grad_norm, typed->scalars.grad_norm);
  expect_same(one, "the checksum", 0, plain->scalars.checksum, typed->scalars.checksum);
  expect_same(one, "the skip decision", 0, plain->scalars.skips, typed->scalars.skips);
  const kernel_non_finite *wanted = &plain->scalars.non_finite;
  const kernel_non_finite *found = &typed->scalars.non_finite;
  expect_same(one, "the ruined tensor", 0, (uint32_t)expected_in_weights(one, plain),
              (uint32_t)found->in_weights);
  expect_same(one, "the dropped tensor", 0, (uint32_t)wanted->in_gradient,
              (uint32_t)found->in_gradient);
  expect_same(one, "the count of dropped steps", 0, wanted->skipped_steps, found->skipped_steps);
  expect_same(one, "the count of groups", 0, 0, typed->scalars.finished_thread_blocks);
  for (int array = 0; array < CASE_ARRAYS; array++) {
    char what[32];
    snprintf(what, sizeof what, "row %d, element", array);
    for (size_t i = 0; i < one->array_length; i++)
      expect_same(one, what, i, value_at(one, plain, false, array, i),
                  value_at(one, typed, true, array, i));
  }
}
