/* Runs seeded jobs of every kind with the named kernels, and prints a digest of each job's memory.
 * test_kernels.py compares the output between instruction sets. Jobs of other types are checked
 * here, against the same in float32. The arguments are the kernels and how many of those jobs. */
#include "core/names.h"
#include "core/util.h"
#include "tests/support/fixture.h"
#include "tests/support/kernel_rig.h"
#include "tests/support/noise.h"

#include "kernels/ops.h"
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CASES = 400, CANNOT_RUN = 77 };

static kernel_rig rig;

/* NaNs count as equal, since processors differ in which one they make. */
static uint64_t absorb(uint64_t digest, const float *values, size_t count) {
  for (size_t i = 0; i < count; i++) {
    uint32_t bits = 0x7fc00000;
    if (!isnan(values[i])) memcpy(&bits, &values[i], sizeof bits);
    digest ^= bits;
    digest = random_next(&digest);
  }
  return digest;
}

static float positive(uint64_t *seed) { return fabsf(random_signed(seed)); }
static bool coin(uint64_t *seed) { return noise_below(seed, 2); }

static void randomize(uint64_t seed) {
  rig.rule = random_rule(&seed);
  rig.scalars.grad_scale = positive(&seed);
  rig.args.max_grad_norm = positive(&seed);
  rig.args.may_finish = coin(&seed);
  rig.args.streaming = coin(&seed);
  rig.args.destination_count = (int)noise_below(&seed, RIG_DESTINATIONS + 1);
  if (coin(&seed)) rig.tensor.master = rig.rows[ROW_MASTER];
  if (coin(&seed)) rig.tensor.scratch = rig.rows[ROW_SCRATCH];

  static const float awkward[] = {0, -0.0F, 1e-40F, 1e-20F, 3e38F, INFINITY, NAN};
  for (size_t left = noise_below(&seed, 4) == 0 ? 20 : 0; left > 0; left--) {
    float *row = rig.rows[noise_below(&seed, ROW_SOURCES + 2)];
    float value = awkward[noise_below(&seed, LENGTH(awkward))];
    row[noise_below(&seed, 40)] = value;
  }
}

static uint64_t run_case(backend *runner, uint64_t index) {
  uint64_t seed = index;
  size_t limit = coin(&seed) ? 70 : RIG_BLOCKS * BLOCK_LENGTH;
  size_t length = 1 + noise_below(&seed, limit);
  rig_reset(&rig, length, 1 + (int)noise_below(&seed, RIG_SOURCES), index);
  randomize(seed);
  kernel_op op = (kernel_op)(index % KERNEL_APPLY_DIRECTION);
  rig_run(&rig, runner, op);
  if (op == KERNEL_SUM_NORM) rig_run(&rig, runner, KERNEL_CLIP);
  if (writes_direction(op)) {
    rig_run(&rig, runner, KERNEL_TRUST_RATIOS);
    rig_run(&rig, runner, KERNEL_APPLY_DIRECTION);
  }
  uint64_t digest = absorb(0, &rig.scalars.grad_scale, 1);
  for (int row = 0; row < RIG_ROWS; row++) digest = absorb(digest, rig.rows[row], RIG_ROW);
  for (int i = 0; i < RIG_BLOCKS; i++)
    digest = absorb(digest, (float[]){rig.norms[i].weights, rig.norms[i].direction}, 2);
  return digest;
}

static void check_types(backend *runner, uint64_t count) {
  backend *reference = NULL;
  if (cpu_backend_create(KERNELS_REFERENCE, 1, &reference) != HALAY_OK) abort();
  for (uint64_t seed = 0; seed < count; seed++) {
    fixture one;
    fixture_choose(&one, seed);
    fixture_tables *plain =
        aligned_alloc(_Alignof(fixture_tables), round_up(one.bytes, _Alignof(fixture_tables)));
    fixture_tables *typed =
        aligned_alloc(_Alignof(fixture_tables), round_up(one.bytes, _Alignof(fixture_tables)));
    if (!plain || !typed) abort();
    fixture_run(reference, fixture_lay_out(&one, plain, (char *)plain, false));
    fixture_run(runner, fixture_lay_out(&one, typed, (char *)typed, true));
    fixture_compare(&one, plain, typed);
    free(plain);
    free(typed);
  }
  reference->destroy(reference);
}

int main(int argc, char **argv) {
  size_t choice = 0;
  backend *runner = NULL;
  if (argc != 3) return 1;
  halay_status status = names_find("kernels", argv[1], kernel_names, KERNEL_CHOICES, &choice);
  if (status == HALAY_OK) status = cpu_backend_create((kernel_choice)choice, 1, &runner);
  if (status != HALAY_OK) {
    puts(halay_last_error());
    return status == HALAY_ERROR_UNSUPPORTED ? CANNOT_RUN : 1;
  }
  puts(runner->name);
  for (uint64_t i = 0; i < CASES; i++) printf("%016" PRIx64 "\n", run_case(runner, i));
  check_types(runner, strtoul(argv[2], NULL, 10));
  runner->destroy(runner);
  return 0;
}
