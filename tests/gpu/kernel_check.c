/* Compares the CUDA kernels with the CPU's reference ones, bit for bit. The argument is the number
 * of seeded cases. Each case has one operation on blocks, and one from reduce_check.h. */
#include "tests/gpu/reduce_check.h"
#include "tests/support/kernel_case.h"

enum { DEFAULT_CASES = 1200, LEAST_CASES = 20, IMAGE_BYTES = 32 << 20 };

int main(int argc, char **argv) {
  size_t cases = count_argument(argc, argv, "CASES", LEAST_CASES, DEFAULT_CASES);
  bare_gpu gpu = bare_gpu_open();
  backend *cpu = NULL;
  must(cpu_backend_create(KERNELS_REFERENCE, 1, &cpu));
  case_tables *expected = bare_gpu_pin(gpu, IMAGE_BYTES);
  case_tables *got = bare_gpu_pin(gpu, IMAGE_BYTES);
  int skipped_steps = 0;
  int large_cases = 0;
  for (uint64_t seed = 0; seed < cases; seed++) {
    kernel_case one;
    kernel_case_choose(&one, seed);
    if (one.bytes > IMAGE_BYTES) must(FAIL(HALAY_ERROR_RESOURCE, "a case is too large"));
    char *on_gpu = bare_gpu_allocate(gpu, one.bytes);
    kernel_case_run(cpu, kernel_case_lay_out(&one, expected, (char *)expected, false));
    kernel_args args = kernel_case_lay_out(&one, got, on_gpu, true);
    must(gpu.device->copy(gpu.device, on_gpu, got, one.bytes, NULL));
    kernel_case_run(gpu.kernels, args);
    must(gpu.device->copy(gpu.device, got, on_gpu, one.bytes, NULL));
    must(gpu.device->synchronize(gpu.device));
    kernel_case_compare(&one, expected, got);
    gpu.device->base.release(&gpu.device->base, on_gpu, one.bytes);
    skipped_steps += got->scalars.skips;
    large_cases += one.tensor_count == CASE_TENSORS;
    check_reduce_case(gpu, seed, (char *)expected, (char *)got, IMAGE_BYTES);
  }
  if (large_cases == 0 || (skipped_steps == 0 && cases >= DEFAULT_CASES))
    must(FAIL(HALAY_ERROR_ARGUMENT, "the seeds miss a kind of case"));
  printf("%s: %zu cases match the CPU bit for bit\n", gpu.device->model, cases);
  gpu.device->release_pinned(gpu.device, expected);
  gpu.device->release_pinned(gpu.device, got);
  cpu->destroy(cpu);
  bare_gpu_close(gpu);
  return EXIT_SUCCESS;
}
