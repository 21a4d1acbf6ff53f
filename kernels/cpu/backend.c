/* Chooses a build of the loops, and splits each launch among the threads. */
#include "kernels/backend.h"

#include "core/os/float_mode.h"
#include "core/os/thread_pool.h"
#include "core/util.h"
#include "kernels/cpu/loops.h"

#include <stdlib.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* With fewer blocks than this, waking a thread takes longer than the work. */
enum { MIN_BLOCKS_PER_TASK = 64, TASKS_PER_THREAD = 4 };

typedef struct cpu_backend {
  backend base;
  cpu_loops *loops;
  thread_pool *pool;
  size_t threads;
} cpu_backend;

typedef struct launch_parts {
  cpu_loops *loops;
  const kernel_args *args;
  size_t parts;
} launch_parts;

#if defined(__x86_64__)
/* Older Clangs do not know "f16c" in __builtin_cpu_supports. */
static bool has_f16c(void) {
  unsigned ecx = 0;
  unsigned unused = 0;
  return __get_cpuid(1, &unused, &unused, &ecx, &unused) && (ecx & bit_F16C);
}
#endif

/* Returns NULL if this processor lacks the instruction set. */
static cpu_loops *loops_for(kernel_choice choice) {
#if defined(__x86_64__)
  if (choice == KERNELS_AVX512 && __builtin_cpu_supports("avx512f")) return cpu_run_avx512;
  if (choice == KERNELS_AVX2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      has_f16c())
    return cpu_run_avx2;
#elif defined(__aarch64__)
  if (choice == KERNELS_NEON) return cpu_run_neon;
#endif
  return choice == KERNELS_REFERENCE ? cpu_run_reference : NULL;
}

static kernel_choice widest_kernels(void) {
  kernel_choice choice = KERNEL_CHOICES - 1;
  while (!loops_for(choice)) choice--;
  return choice;
}

static void run_part(void *argument, size_t index) {
  const launch_parts *split = argument;
  kernel_args part = *split->args;
  size_t blocks = part.end_block - part.first_block;
  part.end_block = part.first_block + blocks * (index + 1) / split->parts;
  part.first_block += blocks * index / split->parts;

  fenv_t saved_mode = float_mode_reset();
  split->loops(&part);
  float_mode_restore(&saved_mode);
}

static halay_status cpu_launch(backend *self, const kernel_args *args, stream_handle stream) {
  (void)stream;
  cpu_backend *cpu = (cpu_backend *)self;
  /* More tasks balance the load better, but a tensor that is split between two cannot be fused. */
  size_t max_parts =
      cpu->threads == 1 || args->may_fuse_apply ? cpu->threads : cpu->threads * TASKS_PER_THREAD;
  size_t useful_parts = max_size(1, (args->end_block - args->first_block) / MIN_BLOCKS_PER_TASK);
  launch_parts split = {cpu->loops, args, min_size(max_parts, useful_parts)};
  if (args->single_threaded) split.parts = 1;
  if (split.parts == 1)
    run_part(&split, 0);
  else
    thread_pool_run(cpu->pool, run_part, &split, split.parts);
  return HALAY_OK;
}

static void cpu_destroy(backend *self) {
  thread_pool_destroy(((cpu_backend *)self)->pool);
  free(self);
}

halay_status cpu_backend_create(kernel_choice choice, int threads, backend **result) {
  if (choice == KERNELS_AUTO) choice = widest_kernels();
  if (!loops_for(choice))
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "this processor cannot run the %s kernels; its best are the %s ones",
                kernel_names[choice], kernel_names[widest_kernels()]);
  cpu_backend *cpu = malloc(sizeof *cpu);
  if (!cpu) return OUT_OF_MEMORY("the CPU back end");
  *cpu = (cpu_backend){
      .base = {kernel_names[choice], &host_allocator, cpu_launch, .destroy = cpu_destroy},
      .loops = loops_for(choice),
      .threads = (size_t)threads};
  halay_status status = thread_pool_create(threads, &cpu->pool);
  if (status == HALAY_OK)
    *result = &cpu->base;
  else
    free(cpu);
  return status;
}
