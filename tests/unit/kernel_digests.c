/* Runs seeded launches of every operation, and prints a digest of the memory after each, which
 * test_kernels.py compares between instruction sets. Then it checks cases of mixed types against
 * the same cases in float32. The arguments are the instruction set and the number of mixed
 * cases. */
#include "core/names.h"
#include "core/util.h"
#include "kernels/ops.h"
#include "tests/support/kernel_case.h"
#include "tests/support/noise.h"
#include "tests/support/one_tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CASES = 400, CANNOT_RUN = 77 };

static one_tensor fixture;

/* NaNs count as equal, since processors differ in which one they make. */
static uint64_t hash_floats(uint64_t digest, const float *values, size_t count) {
  for (size_t i = 0; i < count; i++) {
    uint32_t bits = 0x7fc00000;
    if (!isnan(values[i])) memcpy(&bits, &values[i], sizeof bits);
    digest ^= bits;
    digest = random_next(&digest);
  }
  return digest;
}

static float positive(uint64_t *seed) { return fabsf(random_signed(seed)); }
static bool random_bool(uint64_t *seed) { return noise_below(seed, 2); }

static void randomize(uint64_t seed) {
  fixture.coefficients = random_coefficients(&seed);
  fixture.scalars.grad_scale = positive(&seed);
  fixture.args.limits.max_grad_norm = positive(&seed);
  fixture.args.may_fuse_apply = random_bool(&seed);
  fixture.args.streaming = random_bool(&seed);
  fixture.args.destination_count = (int)noise_below(&seed, MAX_DESTINATIONS + 1);
  if (random_bool(&seed)) fixture.tensor.master = fixture.arrays[ARRAY_MASTER];
  if (random_bool(&seed)) fixture.tensor.scratch = fixture.arrays[ARRAY_SCRATCH];

  static const float edge_values[] = {0, -0.0F, 1e-40F, 1e-20F, 3e38F, INFINITY, NAN};
  for (size_t left = noise_below(&seed, 4) == 0 ? 20 : 0; left > 0; left--) {
    float *array = fixture.arrays[noise_below(&seed, ARRAY_SOURCES + 2)];
    float value = edge_values[noise_below(&seed, LENGTH(edge_values))];
    array[noise_below(&seed, 40)] = value;
  }
}

static uint64_t run_case(backend *kernels, uint64_t index) {
  uint64_t seed = index;
  size_t limit = random_bool(&seed) ? 70 : MAX_BLOCKS * BLOCK_LENGTH;
  size_t length = 1 + noise_below(&seed, limit);
  one_tensor_reset(&fixture, length, 1 + (int)noise_below(&seed, MAX_SOURCES), index);
  randomize(seed);
  kernel_op op = (kernel_op)(index % KERNEL_APPLY_DIRECTION);
  one_tensor_run(&fixture, kernels, op);
  if (op == KERNEL_SUM_NORM) one_tensor_run(&fixture, kernels, KERNEL_CLIP);
  if (writes_direction(op)) {
    one_tensor_run(&fixture, kernels, KERNEL_TRUST_RATIOS);
    one_tensor_run(&fixture, kernels, KERNEL_APPLY_DIRECTION);
  }
  uint64_t digest = hash_floats(0, &fixture.scalars.grad_scale, 1);
  for (int array = 0; array < ARRAY_COUNT; array++)
    digest = hash_floats(digest, fixture.arrays[array], ARRAY_LENGTH);
  for (int i = 0; i < MAX_BLOCKS; i++)
    digest =
        hash_floats(digest, (float[]){fixture.norms[i].weights, fixture.norms[i].direction}, 2);
  return digest;
}

static void check_types(backend *kernels, uint64_t count) {
  backend *reference = NULL;
  if (cpu_backend_create(KERNELS_REFERENCE, 1, &reference) != HALAY_OK) abort();
  for (uint64_t seed = 0; seed < count; seed++) {
    kernel_case one;
    kernel_case_choose(&one, seed);
    case_tables *plain =
        aligned_alloc(_Alignof(case_tables), round_up(one.bytes, _Alignof(case_tables)));
    case_tables *typed =
        aligned_alloc(_Alignof(case_tables), round_up(one.bytes, _Alignof(case_tables)));
    if (!plain || !typed) abort();
    kernel_case_run(reference, kernel_case_lay_out(&one, plain, (char *)plain, false));
    kernel_case_run(kernels, kernel_case_lay_out(&one, typed, (char *)typed, true));
    kernel_case_compare(&one, plain, typed);
    free(plain);
    free(typed);
  }
  reference->destroy(reference);
}

int main(int argc, char **argv) {
  size_t choice = 0;
  backend *kernels = NULL;
  if (argc != 3) return 1;
  halay_status status = names_find("kernels", argv[1], kernel_names, KERNEL_CHOICES, &choice);
  if (status == HALAY_OK) status = cpu_backend_create((kernel_choice)choice, 1, &kernels);
  if (status != HALAY_OK) {
    puts(halay_last_error());
    return status == HALAY_ERROR_UNSUPPORTED ? CANNOT_RUN : 1;
  }
  puts(kernels->name);
  for (uint64_t i = 0; i < CASES; i++) printf("%016" PRIx64 "\n", run_case(kernels, i));
  check_types(kernels, strtoul(argv[2], NULL, 10));
  kernels->destroy(kernels);
  return 0;
}
