/* The kernels' bandwidth on one long float32 tensor, beside a device copy in the same run. The
 * argument is its length; by default, about bert-base's. */
#include "core/util.h"
#include "tests/gpu/bare_gpu.h"

#include <math.h>

enum { DEFAULT_LENGTH = 53458 * BLOCK_LENGTH, ROUNDS = 7, REPEATS = 10 };
enum { WEIGHTS, GRADS, M, V, ARRAYS };

typedef struct tables {
  kernel_tensor tensor;
  kernel_rule rule;
  kernel_update update;
  kernel_scalars scalars;
  kernel_block blocks[];
} tables;

typedef struct trial {
  const char *name;
  double bytes_each;
  int op_count; /* none for the copy */
  kernel_op ops[3];
} trial;

typedef struct rig {
  bare_gpu gpu;
  size_t length, blocks;
  float *arrays[ARRAYS], *ordinary_numbers;
  tables *on_gpu;
  kernel_tables view;
} rig;

static void copy(const rig *self, void *to, const void *from, size_t bytes) {
  must(self->gpu.card->copy(self->gpu.card, to, from, bytes, NULL));
}

static void make_tables(rig *self) {
  size_t bytes = sizeof(tables) + self->blocks * sizeof(kernel_block);
  tables *host = bare_gpu_pin(self->gpu, bytes);
  *host =
      (tables){.tensor = {self->arrays[WEIGHTS], self->arrays[GRADS], self->arrays[M],
                          self->arrays[V], .block_count = (uint32_t)self->blocks, .is_held = true},
               .rule = {.m_keep = 0.9F,
                        .m_gain = 0.1F,
                        .v_keep = 0.999F,
                        .v_gain = 0.001F,
                        .m_debias = 1,
                        .v_debias = 1,
                        .eps = 1e-6F,
                        .lr = 1e-3F,
                        .max_weight_norm = INFINITY,
                        .max_ratio = INFINITY,
                        .adapt = true,
                        .has_momentum = true},
               .scalars = {.unscale = 1, .grad_scale = 1}};
  for (size_t i = 0; i < self->blocks; i++)
    host->blocks[i] =
        (kernel_block){i * BLOCK_LENGTH, i * BLOCK_LENGTH, 0, BLOCK_LENGTH, (uint32_t)i};
  tables *on_gpu = self->on_gpu = bare_gpu_allocate(self->gpu, bytes);
  copy(self, on_gpu, host, bytes);
  must(self->gpu.card->synchronize(self->gpu.card));
  self->gpu.card->release_pinned(self->gpu.card, host);
  self->view = (kernel_tables){on_gpu->blocks,
                               &on_gpu->tensor,
                               1,
                               &on_gpu->rule,
                               &on_gpu->update,
                               bare_gpu_allocate(self->gpu, self->blocks * sizeof(kernel_norms)),
                               NULL,
                               &on_gpu->scalars,
                               NULL};
}

static double time_trial(const rig *self, const trial *what) {
  size_t bytes = self->length * sizeof(float);
  for (int i = 0; i < ARRAYS; i++) copy(self, self->arrays[i], self->ordinary_numbers, bytes);
  must(self->gpu.card->synchronize(self->gpu.card));
  double start = now_seconds();
  for (int repeat = 0; repeat < REPEATS; repeat++) {
    if (what->op_count == 0) copy(self, self->arrays[WEIGHTS], self->arrays[GRADS], bytes);
    for (int i = 0; i < what->op_count; i++) {
      kernel_job job = {.op = what->ops[i], .tables = &self->view, .end_block = self->blocks};
      must(self->gpu.kernels->launch(self->gpu.kernels, &job, NULL));
    }
  }
  must(self->gpu.card->synchronize(self->gpu.card));
  return (now_seconds() - start) / REPEATS;
}

int main(int argc, char **argv) {
  static const trial trials[] = {
      {"device copy", 8, 0, {0}},
      {"AdamW", 28, 1, {KERNEL_ADAMW}},
      {"LAMB", 40, 3, {KERNEL_LAMB_MOMENTS, KERNEL_LAMB_RATES, KERNEL_LAMB_APPLY}},
      {"SGD with momentum", 20, 1, {KERNEL_SGD}},
      {"norm", 4, 1, {KERNEL_SUM_NORM}}};
  rig self = {.gpu = bare_gpu_open()};
  self.blocks =
      max_size(1, (argc > 1 ? strtoul(argv[1], NULL, 10) : DEFAULT_LENGTH) / BLOCK_LENGTH);
  self.length = self.blocks * BLOCK_LENGTH;
  self.ordinary_numbers = bare_gpu_pin(self.gpu, self.length * sizeof(float));
  for (size_t i = 0; i < self.length; i++) self.ordinary_numbers[i] = 1e-3F * (float)(1 + i % 256);
  for (int i = 0; i < ARRAYS; i++)
    self.arrays[i] = bare_gpu_allocate(self.gpu, self.length * sizeof(float));
  make_tables(&self);

  double speeds[LENGTH(trials)] = {0};
  for (int round = 0; round < ROUNDS; round++)
    for (size_t i = 0; i < LENGTH(trials); i++)
      speeds[i] = fmax(speeds[i],
                       trials[i].bytes_each * (double)self.length / time_trial(&self, &trials[i]));
  printf("%zu parameters, best of %d rounds:\n", self.length, ROUNDS);
  for (size_t i = 0; i < LENGTH(trials); i++)
    printf("  %-18s %8.1f GB/s  %3.0f%% of the copy\n", trials[i].name, speeds[i] / 1e9,
           100 * speeds[i] / speeds[0]);
  bare_gpu_close(self.gpu);
  return EXIT_SUCCESS;
}
