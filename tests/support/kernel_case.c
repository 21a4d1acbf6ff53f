#include "tests/support/kernel_case.h"

#include "core/util.h"
#include "kernels/math/real_scalar.h"
#include "kernels/ops.h"
#include "tests/support/noise.h"
#include "tests/support/one_tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The typed layout adds this to every index and subtracts it from every pointer, so a kernel that
 * truncates an index to 32 bits fails. */
#define LARGE_OFFSET ((uint64_t)1 << 33)

/* ---- 16-bit conversions, written independently of the CUDA toolkit's. */

static float round_to(halay_dtype type, float x) {
  if (type == HALAY_F32 || !isfinite(x)) return x;
  if (type == HALAY_F16) return real_round_f16(x);
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static float decode(halay_dtype type, uint16_t bits) {
  int fraction_bits = type == HALAY_F16 ? 10 : 7;
  int bias = type == HALAY_F16 ? 15 : 127;
  int exponent = (bits & 0x7fff) >> fraction_bits;
  int fraction = bits & ((1 << fraction_bits) - 1);
  float size = ldexpf((float)(fraction + ((exponent > 0) << fraction_bits)),
                      exponent + (exponent == 0) - bias - fraction_bits);
  if (exponent == 2 * bias + 1) size = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -size : size;
}

/* `x` is one of the type's values. */
static uint16_t encode(halay_dtype type, float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  if (type == HALAY_BF16) return (uint16_t)(bits >> 16);
  uint32_t size = ((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10);
  if (fabsf(x) < 0x1p-14F) size = (uint32_t)ldexpf(fabsf(x), 24);
  if (!isfinite(x)) size = isnan(x) ? 0x7e00 : 0x7c00;
  return (uint16_t)((bits >> 16 & 0x8000) | size);
}

/* ---- Arrays. */

static halay_dtype type_of(const kernel_case *self, int array) {
  if (array >= DESTINATIONS) return self->args.destination_type;
  if (array >= SOURCES) return self->args.source_type;
  return array <= GRADS ? self->args.tensor_type : HALAY_F32;
}

static bool is_narrow(const kernel_case *self, bool is_typed, int array) {
  return is_typed && type_of(self, array) != HALAY_F32;
}

static size_t offset_of(const kernel_case *self, bool is_typed, int array, size_t index) {
  return sizeof(case_tables) + (size_t)array * self->array_length * sizeof(float) +
         index * (is_narrow(self, is_typed, array) ? 2 : 4);
}

static float value_at(const kernel_case *self, const case_tables *image, bool is_typed, int array,
                      size_t index) {
  const char *at = (const char *)image + offset_of(self, is_typed, array, index);
  if (is_narrow(self, is_typed, array)) return decode(type_of(self, array), *(const uint16_t *)at);
  return round_to(type_of(self, array), *(const float *)at);
}

static void fill_array(const kernel_case *self, case_tables *image, bool is_typed, int array,
                       bool has_edge_value) {
  static const float edge_values[] = {0, -0.0F, 1e-40F, 1e-20F, 3e-6F, 6e4F, 3e38F, INFINITY, NAN};
  uint64_t seed = self->seed * CASE_ARRAYS + (uint64_t)array;
  float *values = (float *)((char *)image + offset_of(self, is_typed, array, 0));
  noise_fill(values, self->array_length, seed);
  if (has_edge_value && self->array_length > 0) {
    float value = edge_values[noise_below(&seed, LENGTH(edge_values))];
    /* Processors differ in which NaN a conversion makes. */
    bool is_checksum =
        self->args.op == KERNEL_CHECKSUM || self->args.op == KERNEL_CHECKSUM_GRADIENTS;
    if (!is_checksum || !isnan(value))
      values[noise_below(&seed, min_size(self->array_length, 300))] = value;
  }
  for (size_t i = 0; i < self->array_length; i++) {
    values[i] = round_to(type_of(self, array), array == V ? fabsf(values[i]) : values[i]);
    uint16_t bits = is_narrow(self, is_typed, array) ? encode(type_of(self, array), values[i]) : 0;
    if (is_narrow(self, is_typed, array))
      memcpy((char *)values + i * sizeof bits, &bits, sizeof bits);
  }
}

/* ---- Choosing a case, and laying it out. */

/* The extra elements let a tensor start unaligned. No kernel may change them. */
static size_t room_for(size_t length) { return round_up(length + 3, TENSOR_ALIGNMENT); }

void kernel_case_choose(kernel_case *self, uint64_t seed) {
  static const halay_dtype types[] = {HALAY_F32, HALAY_F32, HALAY_F16, HALAY_BF16};
  static const size_t limits[] = {6, 300, 3 * BLOCK_LENGTH};
  *self = (kernel_case){.seed = seed, .args.op = (kernel_op)(seed % KERNEL_APPLY_DIRECTION)};
  kernel_args *args = &self->args;
  args->tensor_type = types[noise_below(&seed, LENGTH(types))];
  args->source_type =
      one_in(&seed, 2) ? args->tensor_type : types[noise_below(&seed, LENGTH(types))];
  args->destination_type = types[noise_below(&seed, LENGTH(types))];
  args->source_count = one_in(&seed, 2) ? 1 : (int)noise_below(&seed, MAX_GPU_OPERANDS + 1);
  args->destination_count = (int)noise_below(&seed, CASE_DESTINATIONS + 1);
  args->limits.max_grad_norm = one_in(&seed, 4) ? INFINITY : 1;
  args->limits.may_skip = one_in(&seed, 2);
  args->limits.skip_grad_norm = args->limits.may_skip && one_in(&seed, 3) ? 2 : 0;
  args->includes_frozen = !optimizes(args->op) && args->op != KERNEL_SUM_NORM && one_in(&seed, 2);
  args->wants_statistics = one_in(&seed, 3);
  args->streaming = one_in(&seed, 2);
  args->discards_sum = args->op == KERNEL_SUM_NORM && one_in(&seed, 2);
  if (args->discards_sum) args->destination_count = 0;
  self->has_master = args->tensor_type != HALAY_F32 || one_in(&seed, 4);
  self->has_scratch = args->tensor_type != HALAY_F32 || one_in(&seed, 4);

  /* Some cases have more tensors, and more blocks in one tensor, than there are accumulators. */
  bool is_large = (args->op == KERNEL_SUM_NORM || writes_direction(args->op)) &&
                  self->seed / KERNEL_APPLY_DIRECTION % 16 == 0;
  self->tensor_count = is_large ? CASE_TENSORS : 1 + noise_below(&seed, 5);
  for (size_t i = 0; i < self->tensor_count; i++) {
    size_t limit = limits[noise_below(&seed, LENGTH(limits) - is_large)];
    self->lengths[i] =
        is_large && i == 1 ? (NORM_ACCUMULATORS + 3) * BLOCK_LENGTH + 1 : noise_below(&seed, limit);
    self->array_length += room_for(self->lengths[i]);
  }
  self->bytes = offset_of(self, false, CASE_ARRAYS, 0);
}

typedef struct layout {
  const kernel_case *of;
  char *address;
  bool is_typed;
  uint64_t large_offset;
} layout;

static void *pointer_to(const layout *self, int array, size_t index) {
  size_t width = is_narrow(self->of, self->is_typed, array) ? 2 : 4;
  return self->address + offset_of(self->of, self->is_typed, array, index) -
         self->large_offset * width;
}

/* Makes a 16-bit tensor's master weights round to its weights. If the kernel is sure to refresh
 * them, some stay random, and the plain layout starts from what the refresh must give. */
static void align_masters(const layout *where, case_tables *image, size_t tensor, size_t flat,
                          size_t shift) {
  const kernel_case *self = where->of;
  kernel_op op = self->args.op;
  bool refreshes = op == KERNEL_REFRESH_MASTERS ||
                   (image->updates[tensor].coefficients_index != NOT_UPDATED &&
                    (is_optimizer(op) || (op == KERNEL_SUM_NORM && self->args.wants_statistics)));
  float *masters = (float *)((char *)image + offset_of(self, where->is_typed, MASTER, flat));
  uint64_t seed = self->seed + tensor;
  for (size_t i = 0; i < self->lengths[tensor]; i++) {
    float weight = value_at(self, image, where->is_typed, WEIGHTS, flat + shift + i);
    if (!refreshes || !one_in(&seed, 16)) masters[i] = weight * (1 + 0x1p-13F);
    if (!where->is_typed && round_to(self->args.tensor_type, masters[i]) != weight)
      masters[i] = weight;
  }
}

static size_t lay_out_tensors(const layout *where, case_tables *image, uint64_t *seed) {
  const kernel_case *self = where->of;
  uint32_t blocks = 0;
  for (size_t i = 0, flat = 0; i < self->tensor_count; flat += room_for(self->lengths[i++])) {
    size_t shifts = one_in(seed, 2) ? 0 : noise_below(seed, 16);
    image->tensors[i] =
        (kernel_tensor){.weights = pointer_to(where, WEIGHTS, flat + shifts % 4),
                        .grad = pointer_to(where, GRADS, flat + shifts / 4),
                        .m = pointer_to(where, M, 0),
                        .v = pointer_to(where, V, 0),
                        .master = self->has_master ? pointer_to(where, MASTER, 0) : NULL,
                        .scratch = self->has_scratch ? pointer_to(where, SCRATCH, 0) : NULL,
                        .flat = flat,
                        .first_block = blocks,
                        .block_count = (uint32_t)divide_up(self->lengths[i], BLOCK_LENGTH),
                        .is_held = true};
    image->updates[i].coefficients_index =
        one_in(seed, 8) ? NOT_UPDATED : (uint32_t)noise_below(seed, CASE_COEFFICIENTS);
    if (self->args.tensor_type != HALAY_F32) align_masters(where, image, i, flat, shifts % 4);
    for (size_t at = 0; at < self->lengths[i]; at += BLOCK_LENGTH, blocks++)
      image->blocks[blocks] =
          (kernel_block){.flat = where->large_offset + flat + at,
                         .state = where->large_offset + flat + at,
                         .tensor = (uint32_t)i,
                         .length = (uint32_t)min_size(BLOCK_LENGTH, self->lengths[i] - at),
                         .norm_index = CASE_BLOCKS - 1 - blocks};
  }
  return blocks;
}

kernel_args kernel_case_lay_out(kernel_case *self, case_tables *image, char *address,
                                bool is_typed) {
  uint64_t seed = ~self->seed;
  layout where = {self, address, is_typed, is_typed ? LARGE_OFFSET : 0};
  memset(image, 0, sizeof *image);
  bool has_edge_value = one_in(&seed, 3);
  for (int array = 0; array < CASE_ARRAYS; array++)
    fill_array(self, image, is_typed, array, has_edge_value);
  for (int i = 0; i < CASE_COEFFICIENTS; i++) image->coefficients[i] = random_coefficients(&seed);
  image->scalars.unscale = one_in(&seed, 2) ? 1 : 0.25F;
  image->scalars.grad_scale = fabsf(random_signed(&seed));

  kernel_args args = self->args;
  args.end_block = lay_out_tensors(&where, image, &seed);
  size_t own = noise_below(&seed, 2 * (size_t)args.source_count + 1) / 2;
  for (size_t i = 0; i < MAX_GPU_OPERANDS; i++)
    self->sources[i] = i == own ? NULL : pointer_to(&where, SOURCES + (int)i, one_in(&seed, 8));
  for (int i = 0; i < CASE_DESTINATIONS; i++)
    self->destinations[i] = pointer_to(&where, DESTINATIONS + i, 0);
  case_tables *tables = (case_tables *)address;
  self->tables =
      (kernel_tables){tables->blocks,       tables->tensors,  self->tensor_count,
                      tables->coefficients, tables->updates,  tables->norms,
                      tables->sums,         &tables->scalars, .statistics = tables->statistics};
  args.tables = &self->tables;
  args.sources = self->sources;
  args.destinations = self->destinations;
  if (!is_typed) args.tensor_type = args.source_type = args.destination_type = HALAY_F32;
  return args;
}

/* ---- Running a case, and comparing its two layouts. */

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

/* The plain layout has float32 weights, so its kernels cannot report one that overflows float16. */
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
    expect_same(one, "the gradient's statistic", i, want->gradient, got->gradient);
    expect_same(one, "the weights' statistic", i, want->weights, got->weights);
    expect_same(one, "the count of non-finite elements", i, want->non_finite, got->non_finite);
  }
  for (size_t i = 0; i < CASE_TENSORS; i++)
    expect_same(one, "rate", i, plain->updates[i].adapted_lr, typed->updates[i].adapted_lr);
  expect_same(one, "the gradient's norm", 0, plain->scalars.grad_norm, typed->scalars.grad_norm);
  expect_same(one, "the checksum", 0, plain->scalars.checksum, typed->scalars.checksum);
  expect_same(one, "the skip decision", 0, plain->scalars.skips, typed->scalars.skips);
  const kernel_non_finite *wanted = &plain->scalars.non_finite;
  const kernel_non_finite *found = &typed->scalars.non_finite;
  expect_same(one, "the non-finite weights", 0, (uint32_t)expected_in_weights(one, plain),
              (uint32_t)found->in_weights);
  expect_same(one, "the non-finite gradient", 0, (uint32_t)wanted->in_gradient,
              (uint32_t)found->in_gradient);
  expect_same(one, "the count of skipped steps", 0, wanted->skipped_steps, found->skipped_steps);
  expect_same(one, "the count of thread blocks", 0, 0, typed->scalars.finished_thread_blocks);
  for (int array = 0; array < CASE_ARRAYS; array++) {
    char what[32];
    snprintf(what, sizeof what, "array %d, element", array);
    for (size_t i = 0; i < one->array_length; i++)
      expect_same(one, what, i, value_at(one, plain, false, array, i),
                  value_at(one, typed, true, array, i));
  }
}
