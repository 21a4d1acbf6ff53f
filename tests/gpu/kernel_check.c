/* The CUDA kernels against the CPU's plain ones, bit for bit, on seeded jobs of every kind. */
#include "tests/gpu/bare_gpu.h"
#include "tests/support/scene.h"

enum { CASES = 1200, IMAGE_BYTES = 32 << 20 };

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
    scene_run(cpu, scene_lay_out(&one, expected, (char *)expected, false));
    kernel_job job = scene_lay_out(&one, got, on_gpu, true);
    must(gpu.card->copy(gpu.card, on_gpu, got, one.bytes, NULL));
    scene_run(gpu.kernels, job);
    must(gpu.card->copy(gpu.card, got, on_gpu, one.bytes, NULL));
    must(gpu.card->synchronize(gpu.card));
    scene_compare(&one, expected, got);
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
