/* The CUDA kernels against the CPU's plain ones, bit for bit, on seeded jobs of every kind. */
#include "tests/gpu/bare_gpu.h"
#include "tests/gpu/scene.h"

#include <inttypes.h>
#include <math.h>

enum { CASES = 1200, IMAGE_BYTES = 32 << 20 };

static void run(backend *kernels, kernel_job job) {
  static const kernel_op after_norms[] = {KERNEL_CLIP, KERNEL_ADAMW};
  static const kernel_op after_moments[] = {KERNEL_LAMB_RATES, KERNEL_LAMB_APPLY};
  must(kernels->launch(kernels, &job, NULL));
  if (job.op != KERNEL_SUM_NORM && job.op != KERNEL_LAMB_MOMENTS) return;
  const kernel_op *following = job.op == KERNEL_SUM_NORM ? after_norms : after_moments;
  job.source_count = 0;
  for (int i = 0; i < 2; i++) {
    job.op = following[i];
    must(kernels->launch(kernels, &job, NULL));
  }
}

/* Processors differ in which NaN they make. */
static void expect_same(const scene *one, const char *what, size_t index, double cpu, double gpu) {
  if (isnan(cpu) ? isnan(gpu) : cpu == gpu && !signbit(cpu) == !signbit(gpu)) return;
  printf("failed: in case %" PRIu64 " (operation %d), %s %zu is %a on the CPU but %a on the GPU\n",
         one->seed, (int)one->job.op, what, index, cpu, gpu);
  exit(EXIT_FAILURE);
}

static void compare(const scene *one, const scene_tables *cpu, const scene_tables *gpu) {
  for (size_t i = 0; i < SCENE_BLOCKS; i++) {
    expect_same(one, "the weights' norm", i, cpu->norms[i].weights, gpu->norms[i].weights);
    expect_same(one, "the direction's norm", i, cpu->norms[i].direction, gpu->norms[i].direction);
  }
  for (size_t i = 0; i < SCENE_TENSORS; i++)
    expect_same(one, "rate", i, cpu->updates[i].lamb_rate, gpu->updates[i].lamb_rate);
  expect_same(one, "the gradient's norm", 0, cpu->scalars.grad_norm, gpu->scalars.grad_norm);
  expect_same(one, "the checksum", 0, cpu->scalars.checksum, gpu->scalars.checksum);
  expect_same(one, "the skip decision", 0, cpu->scalars.skips, gpu->scalars.skips);
  expect_same(one, "the count of groups", 0, 0, gpu->scalars.finished_groups);
  for (int row = 0; row < SCENE_ROWS; row++) {
    char what[32];
    snprintf(what, sizeof what, "row %d, element", row);
    for (size_t i = 0; i < one->row_length; i++)
      expect_same(one, what, i, scene_value(one, cpu, false, row, i),
                  scene_value(one, gpu, true, row, i));
  }
}

int main(void) {
  bare_gpu gpu = bare_gpu_open();
  backend *cpu = NULL;
  must(cpu_backend_create(KERNELS_REFERENCE, 1, &cpu));
  scene_tables *expected = bare_gpu_pin(gpu, IMAGE_BYTES);
  scene_tables *got = bare_gpu_pin(gpu, IMAGE_BYTES);
  int skipped_steps = 0;
  int large_cases = 0;
  for (uint64_t seed = 0; seed < CASES; seed++) {
    scene one;
    scene_choose(&one, seed);
    if (one.bytes > IMAGE_BYTES) must(FAIL(HALAY_ERROR_RESOURCE, "a case is too large"));
    char *on_gpu = bare_gpu_allocate(gpu, one.bytes);
    run(cpu, scene_lay_out(&one, expected, (char *)expected, false));
    kernel_job job = scene_lay_out(&one, got, on_gpu, true);
    must(gpu.card->copy(gpu.card, on_gpu, got, one.bytes, NULL));
    run(gpu.kernels, job);
    must(gpu.card->copy(gpu.card, got, on_gpu, one.bytes, NULL));
    must(gpu.card->synchronize(gpu.card));
    compare(&one, expected, got);
    gpu.card->base.release(&gpu.card->base, on_gpu, one.bytes);
    skipped_steps += got->scalars.skips;
    large_cases += one.tensor_count == SCENE_TENSORS;
  }
  if (skipped_steps == 0 || large_cases == 0)
    must(FAIL(HALAY_ERROR_ARGUMENT, "the seeds miss a kind of case"));
  printf("%s: %d cases match the CPU bit for bit\n", gpu.card->model, CASES);
  gpu.card->release_pinned(gpu.card, expected);
  gpu.card->release_pinned(gpu.card, got);
  cpu->destroy(cpu);
  bare_gpu_close(gpu);
  return EXIT_SUCCESS;
}
