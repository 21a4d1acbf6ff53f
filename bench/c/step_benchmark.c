#include "bench/c/step_benchmark.h"

#include "bench/c/cpu_variants.h"
#include "bench/c/gpu_variants.h"
#include "cli/errors.h"
#include "cli/flags.h"
#include "cli/print.h"
#include "cli/topology.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define WORKLOADS "bench/workloads/, installed as share/halay/workloads/"

typedef struct benchmark {
  step_config config;
  const char *device;
  timing timing;
} benchmark;

static bool parse(int argc, char **argv, benchmark *self, const char **path) {
  step_config *config = &self->config;
  const char *precision = "fp32";
  const char *compression = "none";
  const flag flags[] = {
      {"workload", "FILE.tsv", "tensor names and shapes; see " WORKLOADS, .text = path},
      {"optimizer", "adam|adamw|lamb|sgd", "(adamw)", .text = &config->optimizer},
      {"strategy", "auto|sharded|hybrid|replicated", "(auto)", .text = &config->strategy},
      {"device", "auto|cpu|cuda", "(cpu)", .text = &self->device},
      {"steps", "K", "how many to time (20)", .integer = &self->timing.steps, .min = 1},
      {"max-grad-norm", "X", "clip by global norm (off)", .number = &config->max_grad_norm},
      {"precision", "fp32|bf16|fp16", "of weights and gradients (fp32)", .text = &precision},
      {"compression", "none|bf16|fp16", "what float32 gradients travel as (none)",
       .text = &compression},
      {"dynamic-scale", NULL, "use a dynamic loss scale", .is_set = &config->has_dynamic_scale},
      {"backward-ms", "X", "also time the step after a backward pass of X ms",
       .number = &config->backward_ms},
      {"backward-sleeps", NULL, "that pass sleeps, as a GPU's host does, instead of computing",
       .is_set = &config->backward_sleeps},
      {"adopt", NULL, "keep the tensors in the program's own memory", .is_set = &config->adopts},
      {"no-baselines", NULL, "time Halay alone, in a third of the memory",
       .is_set = &config->no_baselines},
  };
  const command spec = {"Usage: [mpirun -np N] halay-bench step --workload FILE.tsv [FLAG]...\n"
                        "Times whole steps: average, update, and new weights on every rank.",
                        flags, sizeof flags / sizeof flags[0]};
  if (!flags_parse(&spec, argc, argv)) return false;
  if (strcmp(precision, "fp32") != 0)
    config->dtype = strcmp(precision, "fp16") == 0 ? HALAY_F16 : HALAY_BF16;
  if (strcmp(compression, "none") != 0)
    config->compression =
        strcmp(compression, "fp16") == 0 ? HALAY_COMPRESS_F16 : HALAY_COMPRESS_BF16;
  if (config->dtype != HALAY_F32 && config->adopts) return fail("--adopt needs --precision fp32");
  if (self->timing.steps > MAX_STEPS) return fail("--steps may be at most %d", MAX_STEPS);
  return *path || fail("--workload is needed; there are some in " WORKLOADS);
}

/* Returns the bytes that the kernels read and write for each parameter, in a step on one rank. */
static double update_bytes(const step_config *config) {
  bool clips = config->max_grad_norm > 0 || config->has_dynamic_scale;
  /* In 16 bits the update reads 2 bytes less of gradient, but reads and writes a 2-byte weight
   * beside the master weight. */
  double extra = config->dtype == HALAY_F32 ? 4 * clips : 2 + 2 * clips;
  if (strcmp(config->optimizer, "sgd") == 0) return 12 + extra;
  return (strcmp(config->optimizer, "lamb") == 0 ? 40 : 28) + extra;
}

/* Returns memory bandwidth for the copy, and for a step on one GPU. On several GPUs the
 * interconnect is the limit, so the result is NCCL's bus bandwidth, which counts the bytes that
 * each rank must send in an allreduce of the model. */
static double gigabytes_per_second(const benchmark *self, int index) {
  const char *key = self->timing.variants[index]->key;
  double ranks = halay_size(self->config.context);
  bool is_16_bit = strcmp(key, "step") == 0 && self->config.dtype != HALAY_F32;
  double bytes = 2 * (is_16_bit ? 2 : 4) * (ranks - 1) / ranks;
  if (strcmp(key, "memcpy") == 0) bytes = 2 * sizeof(float);
  if (strcmp(key, "step") == 0 && ranks == 1) bytes = update_bytes(&self->config);
  return bytes * (double)self->config.model.parameters / self->timing.median_ms[index] / 1e6;
}

static void print_times(const benchmark *self) {
  bool is_on_gpu = halay_gpu_index(self->config.context) >= 0;
  printf("median of %" PRId64 " steps:\n", self->timing.steps);
  for (int i = 0; i < self->timing.count; i++) {
    const variant *timed = self->timing.variants[i];
    bool is_bus = halay_size(self->config.context) > 1 && strcmp(timed->key, "memcpy") != 0;
    printf("  %-28s %10.3f ms  %6.2fx", timed->label, self->timing.median_ms[i],
           self->timing.median_ms[i] / self->timing.median_ms[0]);
    if (is_on_gpu)
      printf("  %8.1f GB/s of %s", gigabytes_per_second(self, i), is_bus ? "bus" : "memory");
    printf("\n");
  }
  for (int i = 0; i < self->timing.count; i++) {
    printf("%s%s_ms=%.4f", i > 0 ? " " : "", self->timing.variants[i]->key,
           self->timing.median_ms[i]);
    if (is_on_gpu)
      printf(" %s_gbps=%.4g", self->timing.variants[i]->key, gigabytes_per_second(self, i));
  }
  printf("\n");
}

static void print_results(const benchmark *self) {
  const step_config *config = &self->config;
  halay_memory_report memory = {HALAY_MEMORY_REPORT_DEFAULTS};
  check(halay_optimizer_memory(self->timing.variants[0]->optimizer, &memory));
  print_line(stdout, "%s: %zu tensor(s), %zu parameter(s)", config->model.path, config->model.count,
             config->model.parameters);
  printf("%s, %s; ", config->optimizer,
         halay_optimizer_strategy(self->timing.variants[0]->optimizer));
  print_topology(config->context);
  printf("rank 0 holds %.2f bytes of state a parameter and %.1f MiB of staging\n",
         (double)memory.state_bytes / (double)config->model.parameters,
         (double)memory.staging_bytes / (1 << 20));
  print_times(self);
}

void step_benchmark(int argc, char **argv) {
  benchmark self = {
      .config = {.optimizer = "adamw", .strategy = "auto"}, .device = "cpu", .timing.steps = 20};
  const char *path = NULL;
  bool are_flags_valid = parse(argc, argv, &self, &path);
  const char *device = are_flags_valid ? self.device : "cpu";
  check(
      halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device}, &self.config.context));
  check_all(self.config.context, are_flags_valid && workload_read(path, &self.config.model));

  if (halay_gpu_index(self.config.context) >= 0)
    add_gpu_variants(&self.config, &self.timing);
  else
    add_cpu_variants(&self.config, &self.timing);
  timing_run(&self.timing);
  if (halay_rank(self.config.context) == 0) print_results(&self);

  for (int i = 0; i < self.timing.count; i++)
    self.timing.variants[i]->destroy(self.timing.variants[i]);
  workload_free(&self.config.model);
  check(halay_shutdown(self.config.context));
}
