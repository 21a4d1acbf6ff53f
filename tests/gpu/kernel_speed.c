/* Measures the kernels' bandwidth on one long tensor of each type, and compares it with a device
 * copy's. The argument is the tensor's length, which by default is about bert-base's size. */
#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/float16.h"
#include "kernels/ops.h"
#include "tests/gpu/bare_gpu.h"

enum { DEFAULT_LENGTH = 53458 * BLOCK_LENGTH, TYPES = HALAY_BF16 + 1, TARGET_PERCENT = 90 };
enum { ROUNDS = 4, MAX_REPEATS = 20 };
enum { WEIGHTS, GRADS, M, V, MASTER, SCRATCH, ARRAYS };

typedef struct tables {
  kernel_tensor tensors[TYPES];
  kernel_coefficients coefficients;
  kernel_update update;
  kernel_scalars scalars;
  kernel_block blocks[];
} tables;

typedef enum benchmark_kind {
  DEVICE_COPY,
  ON_BLOCKS,
  WIDEN,
  NARROW,
  COPY,
  REDUCE,
  FLAG
} benchmark_kind;

/* For each element, a benchmark moves `floats` float32s and `typed` values of the tensor's type. An
 * update of a 16-bit tensor also reads and writes the 16-bit weights, which measure() adds. */
typedef struct benchmark {
  const char *name;
  benchmark_kind kind;
  int floats, typed;
  kernel_op op;
  int sources; /* kernel_args.source_count */
} benchmark;

static const benchmark device_copy = {"device copy", DEVICE_COPY, .floats = 2};
static const benchmark benchmarks[] = {
    {"AdamW", ON_BLOCKS, 6, 1, KERNEL_ADAMW, 1},
    {"AdamW, from a stored sum", ON_BLOCKS, 7, 0, KERNEL_ADAMW, 0},
    {"SGD with momentum", ON_BLOCKS, 4, 1, KERNEL_SGD, 1},
    {"SGD, from a stored sum", ON_BLOCKS, 5, 0, KERNEL_SGD, 0},
    {"LAMB's moments", ON_BLOCKS, 6, 1, KERNEL_LAMB, 1},
    {"LAMB's moments, from a stored sum", ON_BLOCKS, 7, 0, KERNEL_LAMB, 0},
    {"LAMB's apply", ON_BLOCKS, 3, 0, KERNEL_APPLY_DIRECTION, 0},
    {"norm", ON_BLOCKS, 0, 1, KERNEL_SUM_NORM, 1},
    {"norm, from a stored sum", ON_BLOCKS, 1, 0, KERNEL_SUM_NORM, 0},
    {"sum of 2 sources", ON_BLOCKS, 1, 2, KERNEL_SUM, 2},
    {"sum of 8 sources", ON_BLOCKS, 1, 8, KERNEL_SUM, 8},
    {"checksum", ON_BLOCKS, 0, 1, KERNEL_CHECKSUM, 1},
    {"convert to float32", WIDEN, .floats = 1, .typed = 1},
    {"convert from float32", NARROW, .floats = 1, .typed = 1},
    {"copy kernel", COPY, .typed = 2},
    {"reduce 2 sources", REDUCE, .typed = 3, .sources = 2},
    {"reduce 8 sources", REDUCE, .typed = 9, .sources = 8},
    {"non-finite check", FLAG, .typed = 1}};

typedef struct test_data {
  bare_gpu gpu;
  size_t blocks, array_bytes;
  int repeats;
  char *arrays[ARRAYS];
  float (*patterns)[BLOCK_LENGTH]; /* pinned: ordinary numbers, in each type */
  tables *on_gpu;
  kernel_norms *norms;
} test_data;

static void copy(const test_data *self, void *to, const void *from, size_t bytes) {
  must(self->gpu.device->copy(self->gpu.device, to, from, bytes, NULL));
}

static void make_patterns(test_data *self) {
  self->patterns = bare_gpu_pin(self->gpu, TYPES * sizeof *self->patterns);
  for (size_t i = 0; i < 2 * (size_t)BLOCK_LENGTH; i++) {
    float x = 1e-3F * (float)(1 + i % 256);
    self->patterns[HALAY_F32][i % BLOCK_LENGTH] = x;
    ((uint16_t *)self->patterns[HALAY_F16])[i] = to_f16(x);
    ((uint16_t *)self->patterns[HALAY_BF16])[i] = to_bf16(x);
  }
}

static void fill_arrays(const test_data *self, halay_dtype type) {
  for (int i = 0; i < ARRAYS; i++) {
    char *array = self->arrays[i];
    copy(self, array, self->patterns[i <= GRADS ? type : HALAY_F32], sizeof *self->patterns);
    for (size_t done = sizeof *self->patterns; done < self->array_bytes; done *= 2)
      copy(self, array + done, array, min_size(done, self->array_bytes - done));
  }
}

static void make_tables(test_data *self) {
  size_t bytes = sizeof(tables) + self->blocks * sizeof(kernel_block);
  tables *host = bare_gpu_pin(self->gpu, bytes);
  *host = (tables){.coefficients = {.m_keep = 0.9F,
                                    .m_gain = 0.1F,
                                    .v_keep = 0.999F,
                                    .v_gain = 0.001F,
                                    .m_debias = 1,
                                    .v_debias = 1,
                                    .eps = 1e-6F,
                                    .lr = 1e-3F,
                                    .has_momentum = true},
                   .update.adapted_lr = 1e-3F,
                   .scalars = {.unscale = 1, .grad_scale = 1}};
  for (int type = 0; type < TYPES; type++)
    host->tensors[type] =
        (kernel_tensor){.weights = self->arrays[WEIGHTS],
                        .grad = self->arrays[GRADS],
                        .m = (float *)self->arrays[M],
                        .v = (float *)self->arrays[V],
                        .master = type == HALAY_F32 ? NULL : (float *)self->arrays[MASTER],
                        .scratch = type == HALAY_F32 ? NULL : (float *)self->arrays[SCRATCH]};
  for (size_t i = 0; i < self->blocks; i++)
    host->blocks[i] =
        (kernel_block){i * BLOCK_LENGTH, i * BLOCK_LENGTH, 0, BLOCK_LENGTH, (uint32_t)i};
  self->on_gpu = bare_gpu_allocate(self->gpu, bytes);
  self->norms = bare_gpu_allocate(self->gpu, self->blocks * sizeof(kernel_norms));
  copy(self, self->on_gpu, host, bytes);
  must(self->gpu.device->synchronize(self->gpu.device));
  self->gpu.device->release_pinned(self->gpu.device, host);
}

/* Several sources are equal parts of the weights' array, as a bucket's shards are. */
static size_t blocks_of(const test_data *self, const benchmark *what) {
  return what->sources > 1 ? divide_up(self->blocks, (size_t)what->sources) : self->blocks;
}

static halay_status launch_on_blocks(const test_data *self, const benchmark *what,
                                     halay_dtype type) {
  tables *on_gpu = self->on_gpu;
  const void *sources[MAX_GPU_OPERANDS] = {NULL};
  for (int i = 0; what->sources > 1 && i < what->sources; i++)
    sources[i] = self->arrays[WEIGHTS] +
                 (size_t)i * blocks_of(self, what) * BLOCK_LENGTH * dtype_bytes(type);
  kernel_args args = {.op = what->op,
                      .tables = &(kernel_tables){on_gpu->blocks, &on_gpu->tensors[type], 1,
                                                 &on_gpu->coefficients, &on_gpu->update,
                                                 self->norms, .scalars = &on_gpu->scalars},
                      .end_block = blocks_of(self, what),
                      .tensor_type = type,
                      .source_type = type,
                      .sources = sources,
                      .source_count = what->sources,
                      .discards_sum = what->op == KERNEL_SUM_NORM};
  return self->gpu.kernels->launch(self->gpu.kernels, &args, NULL);
}

static halay_status launch(const test_data *self, const benchmark *what, halay_dtype type) {
  backend *kernels = self->gpu.kernels;
  size_t length = blocks_of(self, what) * BLOCK_LENGTH;
  segment elements = {self->arrays[what->kind == NARROW ? M : WEIGHTS], self->arrays[V], length};
  reduce_spec spec = plain_copy(type);
  if (what->kind != COPY) spec.divisor = 2;
  if (what->kind == WIDEN) spec.to = HALAY_F32;
  if (what->kind == NARROW) spec.from = HALAY_F32;
  strided_sources sources = {elements.from, length * dtype_bytes(type), length, what->sources};
  switch (what->kind) {
  case DEVICE_COPY:
    return self->gpu.device->copy(self->gpu.device, elements.to, elements.from,
                                  length * sizeof(float), NULL);
  case ON_BLOCKS: return launch_on_blocks(self, what, type);
  case REDUCE: return kernels->reduce(kernels, &spec, sources, elements.to, NULL);
  case FLAG: return kernels->flag_non_finite(kernels, type, elements, NULL);
  default: return kernels->convert(kernels, &spec, &elements, 1, NULL);
  }
}

/* Returns bytes per second. */
static double measure(const test_data *self, const benchmark *what, halay_dtype type) {
  fill_arrays(self, type);
  must(self->gpu.device->synchronize(self->gpu.device));
  double start = now_seconds();
  for (int repeat = 0; repeat < self->repeats; repeat++) must(launch(self, what, type));
  must(self->gpu.device->synchronize(self->gpu.device));
  double seconds = (now_seconds() - start) / self->repeats;
  size_t typed = (size_t)what->typed + refreshes_masters(what->op, false, type) +
                 (updates_weights(what->op) && type != HALAY_F32);
  size_t bytes_each = (size_t)what->floats * sizeof(float) + typed * dtype_bytes(type);
  return (double)(bytes_each * blocks_of(self, what) * BLOCK_LENGTH) / seconds;
}

static void report(double copy_speed, double speeds[TYPES][LENGTH(benchmarks)]) {
  int updates = 0;
  int met = 0;
  printf("  %-42s %8.1f GB/s\n", device_copy.name, copy_speed / 1e9);
  for (int type = 0; type < TYPES; type++)
    for (size_t i = 0; i < LENGTH(benchmarks); i++) {
      double percent = 100 * speeds[type][i] / copy_speed;
      bool is_update = optimizes(benchmarks[i].op) || takes_norms(benchmarks[i].op);
      const char *outcome = percent >= TARGET_PERCENT ? "  met" : "  missed";
      printf("  %-9s %-32s %8.1f GB/s  %5.1f%% of the copy%s\n", dtype_name(type),
             benchmarks[i].name, speeds[type][i] / 1e9, percent, is_update ? outcome : "");
      updates += is_update;
      met += is_update && percent >= TARGET_PERCENT;
    }
  printf("%d of %d update kernels reach %d%% of the copy\n", met, updates, TARGET_PERCENT);
}

int main(int argc, char **argv) {
  size_t length = count_argument(argc, argv, "LENGTH", 1, DEFAULT_LENGTH);
  test_data self = {.gpu = bare_gpu_open(), .blocks = divide_up(length, BLOCK_LENGTH)};
  /* A tensor of a few blocks only shows that the program works, so it gets few repeats. */
  self.repeats = (int)min_size(self.blocks, MAX_REPEATS);
  self.array_bytes = round_up(self.blocks, MAX_GPU_OPERANDS) * BLOCK_LENGTH * sizeof(float);
  for (int i = 0; i < ARRAYS; i++) self.arrays[i] = bare_gpu_allocate(self.gpu, self.array_bytes);
  make_patterns(&self);
  make_tables(&self);

  double copy_speed = 0;
  double speeds[TYPES][LENGTH(benchmarks)] = {0};
  for (int round = 0; round < ROUNDS; round++)
    for (int type = 0; type < TYPES; type++) {
      copy_speed = fmax(copy_speed, measure(&self, &device_copy, type));
      for (size_t i = 0; i < LENGTH(benchmarks); i++)
        speeds[type][i] = fmax(speeds[type][i], measure(&self, &benchmarks[i], type));
    }
  printf("%zu parameters, best of %d rounds:\n", self.blocks * BLOCK_LENGTH, ROUNDS);
  report(copy_speed, speeds);
  bare_gpu_close(self.gpu);
  return EXIT_SUCCESS;
}
