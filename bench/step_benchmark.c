/* A whole step, beside its baselines. */
#include "bench/race.h"
#include "cli/flags.h"
#include "cli/layout.h"
#include "cli/outcome.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define WORKLOADS "bench/workloads/, installed as share/halay/workloads/"

typedef struct benchmark {
  trial what;
  const char *device;
  bool alone;
  race timing;
} benchmark;

static bool parse(int argc, char **argv, benchmark *self, const char **path) {
  trial *what = &self->what;
  const char *precision = "fp32";
  const char *compression = "none";
  const flag flags[] = {
      {"workload", "FILE.tsv", "tensor names and shapes; see " WORKLOADS, .text = path},
      {"optimizer", "adamw|lamb|sgd", "(adamw)", .text = &what->optimizer},
      {"strategy", "sharded|replicated", "(sharded)", .text = &what->strategy},
      {"device", "auto|cpu|cuda", "(cpu)", .text = &self->device},
      {"steps", "K", "how many to time (20)", .integer = &self->timing.steps, .min = 1},
      {"max-grad-norm", "X", "clip by global norm (off)", .number = &what->max_grad_norm},
      {"precision", "fp32|bf16|fp16", "of weights and gradients (fp32)", .text = &precision},
      {"compression", "none|bf16|fp16", "what float32 gradients travel as (none)",
       .text = &compression},
      {"dynamic-scale", NULL, "use a dynamic loss scale", .is_set = &what->has_dynamic_scale},
      {"backward-ms", "X", "also time it after a backward pass that long",
       .number = &what->backward_ms},
      {"adopt", NULL, "keep the tensors in the program's own memory", .is_set = &what->adopts},
      {"no-baselines", NULL, "time Halay alone, in a third of the memory", .is_set = &self->alone},
  };
  const command spec = {"Usage: [mpirun -np N] halay-bench step --workload FILE.tsv [FLAG]...\n"
                        "Times whole steps: average, update, and new weights on every rank.",
                        flags, sizeof flags / sizeof flags[0]};
  if (!flags_parse(&spec, argc, argv)) return false;
  if (strcmp(precision, "fp32") != 0)
    what->dtype = strcmp(precision, "fp16") == 0 ? HALAY_F16 : HALAY_BF16;
  if (strcmp(compression, "none") != 0)
    what->compression = strcmp(compression, "fp16") == 0 ? HALAY_COMPRESS_F16 : HALAY_COMPRESS_BF16;
  if (what->dtype != HALAY_F32 && what->adopts) return refuse("--adopt needs --precision fp32");
  if (self->timing.steps > MAX_STEPS) return refuse("--steps may be at most %d", MAX_STEPS);
  return *path || refuse("--workload is needed; there are some in " WORKLOADS);
}

/* What the kernels of one rank read and write for each parameter that they update. */
static double update_bytes(const trial *what) {
  double clipping = what->max_grad_norm > 0 || what->has_dynamic_scale ? 4 : 0;
  /* A 16-bit gradient saves what writing the rounded weight costs. */
  if (what->dtype != HALAY_F32) clipping /= 2;
  if (strcmp(what->optimizer, "sgd") == 0) return 12 + clipping;
  return (strcmp(what->optimizer, "lamb") == 0 ? 40 : 28) + clipping;
}

/* On one GPU a step is bound by its memory, and on several by the links between them. There the
 * measure is NCCL's bus bandwidth: what an allreduce of the model must send from each rank. */
static double gigabytes_a_second(const benchmark *self, int index) {
  const char *key = self->timing.contenders[index]->key;
  double ranks = halay_size(self->what.context);
  bool is_narrow = strcmp(key, "step") == 0 && self->what.dtype != HALAY_F32;
  double bytes = 2 * (is_narrow ? 2 : 4) * (ranks - 1) / ranks;
  if (strcmp(key, "memcpy") == 0) bytes = 2 * sizeof(float);
  if (strcmp(key, "step") == 0 && ranks == 1) bytes = update_bytes(&self->what);
  return bytes * (double)self->what.model.parameters / self->timing.median_ms[index] / 1e6;
}

static void print_times(const benchmark *self) {
  bool is_on_gpu = halay_gpu_index(self->what.context) >= 0;
  printf("median of %" PRId64 " steps:\n", self->timing.steps);
  for (int i = 0; i < self->timing.count; i++) {
    const contender *runner = self->timing.contenders[i];
    bool is_bus = halay_size(self->what.context) > 1 && strcmp(runner->key, "memcpy") != 0;
    printf("  %-28s %10.3f ms  %6.2fx", runner->label, self->timing.median_ms[i],
           self->timing.median_ms[i] / self->timing.median_ms[0]);
    if (is_on_gpu)
      printf("  %8.1f GB/s of %s", gigabytes_a_second(self, i), is_bus ? "bus" : "memory");
    printf("\n");
  }
  for (int i = 0; i < self->timing.count; i++) {
    printf("%s%s_ms=%.4f", i > 0 ? " " : "", self->timing.contenders[i]->key,
           self->timing.median_ms[i]);
    if (is_on_gpu)
      printf(" %s_gbps=%.4g", self->timing.contenders[i]->key, gigabytes_a_second(self, i));
  }
  printf("\n");
}

static void print_results(const benchmark *self) {
  const trial *what = &self->what;
  halay_memory_report memory = {HALAY_MEMORY_REPORT_DEFAULTS};
  check(halay_optimizer_memory(self->timing.contenders[0]->optimizer, &memory));
  print_line(stdout, "%s: %zu tensor(s), %zu parameter(s)", what->model.path, what->model.count,
             what->model.parameters);
  printf("%s, %s; ", what->optimizer, what->strategy);
  print_layout(what->context);
  printf("rank 0 holds %.2f bytes of state a parameter and %.1f MiB of staging\n",
         (double)memory.state_bytes / (double)what->model.parameters,
         (double)memory.staging_bytes / (1 << 20));
  print_times(self);
}

static void enter_contenders(benchmark *self) {
  static const contender_maker cpu_contenders[] = {halay_contender, memcpy_contender,
                                                   plain_contender, flat_loop_contender, NULL};
  static const contender_maker variants[] = {halay_contender, float32_contender, unscaled_contender,
                                             memcpy_contender, NULL};
  static const contender_maker overlaps[] = {halay_contender, serial_contender,
                                             overlapped_contender, NULL};
  const trial *what = &self->what;
  const contender_maker *makers = cpu_contenders;
  if (what->dtype != HALAY_F32 || what->compression || what->has_dynamic_scale) makers = variants;
  if (what->backward_ms > 0) makers = overlaps;
  if (halay_gpu_index(what->context) >= 0) makers = gpu_contenders;
  for (int i = 0; makers[i] && (i == 0 || !self->alone); i++) {
    contender *runner = makers[i](&self->what);
    if (runner) self->timing.contenders[self->timing.count++] = runner;
  }
}

void step_benchmark(int argc, char **argv) {
  benchmark self = {
      .what = {.optimizer = "adamw", .strategy = "sharded"}, .device = "cpu", .timing.steps = 20};
  const char *path = NULL;
  bool is_understood = parse(argc, argv, &self, &path);
  const char *device = is_understood ? self.device : "cpu";
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device}, &self.what.context));
  check_all(self.what.context, is_understood && workload_read(path, &self.what.model));

  enter_contenders(&self);
  race_run(&self.timing);
  if (halay_rank(self.what.context) == 0) print_results(&self);

  for (int i = 0; i < self.timing.count; i++)
    self.timing.contenders[i]->destroy(self.timing.contenders[i]);
  workload_free(&self.what.model);
  check(halay_shutdown(self.what.context));
}
