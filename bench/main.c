/* halay-bench: times a whole step beside its baselines, in one run. */
#include "bench/contender.h"
#include "cli/flags.h"
#include "cli/layout.h"
#include "cli/outcome.h"
#include "cli/stopwatch.h"

#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CONTENDERS = 4, STEPS_PER_TURN = 5, WARM_UP_STEPS = 2, MAX_STEPS = 1000000 };

typedef struct race {
  trial what;
  const char *device;
  int64_t steps;
  bool alone;
  contender *contenders[MAX_CONTENDERS]; /* Halay's first */
  double median_ms[MAX_CONTENDERS];
  int count;
} race;

static bool parse(int argc, char **argv, race *self, const char **path) {
  trial *what = &self->what;
  const flag flags[] = {
      {"workload", "FILE.tsv", "tensor names and shapes; see bench/workloads/", .text = path},
      {"optimizer", "adamw|lamb|sgd", "(adamw)", .text = &what->optimizer},
      {"strategy", "sharded|replicated", "(sharded)", .text = &what->strategy},
      {"device", "auto|cpu|cuda", "(cpu)", .text = &self->device},
      {"steps", "K", "how many to time (20)", .integer = &self->steps, .min = 1},
      {"max-grad-norm", "X", "clip by global norm (off)", .number = &what->max_grad_norm},
      {"adopt", NULL, "keep the tensors in the program's own memory", .is_set = &what->adopts},
      {"no-baselines", NULL, "time Halay alone, in a third of the memory", .is_set = &self->alone},
  };
  const command spec = {"Usage: [mpirun -np N] halay-bench step --workload FILE.tsv [FLAG]...\n"
                        "Times whole steps: average, update, and new weights on every rank.",
                        flags, sizeof flags / sizeof flags[0]};
  bool has_command = argc > 1 && argv[1][0] != '-';
  if (!flags_parse(&spec, argc - has_command, argv + has_command)) return false;
  if (!has_command || strcmp(argv[1], "step") != 0)
    return refuse("the first argument must be the benchmark, and the only one is: step");
  if (self->steps > MAX_STEPS) return refuse("--steps may be at most %d", MAX_STEPS);
  return *path || refuse("--workload is needed; there are some in bench/workloads/");
}

/* A step lasts from the moment all ranks have gradients until the last one is done. */
static double time_one_step(contender *runner) {
  runner->prepare(runner);
  MPI_Barrier(MPI_COMM_WORLD);
  stopwatch watch = stopwatch_start();
  runner->run(runner);
  double ms = 1e3 * stopwatch_lap(&watch);
  MPI_Allreduce(MPI_IN_PLACE, &ms, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return ms;
}

static int compare_times(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The contenders take turns, so a machine whose speed drifts is equally unfair to all. Each turn
 * begins with untimed steps, which bring that contender's data back into the cache. */
static void run_race(race *self) {
  size_t steps = (size_t)self->steps;
  double *times = allocate((size_t)self->count * steps, sizeof *times);
  for (size_t first = 0; first < steps; first += STEPS_PER_TURN)
    for (int i = 0; i < self->count; i++) {
      for (int warm = 0; warm < WARM_UP_STEPS; warm++) time_one_step(self->contenders[i]);
      for (size_t step = first; step < steps && step < first + STEPS_PER_TURN; step++)
        times[(size_t)i * steps + step] = time_one_step(self->contenders[i]);
    }
  for (int i = 0; i < self->count; i++) {
    double *own = times + (size_t)i * steps;
    qsort(own, steps, sizeof *own, compare_times);
    self->median_ms[i] = (own[(steps - 1) / 2] + own[steps / 2]) / 2;
  }
  free(times);
}

/* What the kernels of one rank read and write for each parameter that they update. */
static double update_bytes(const trial *what) {
  double clipping = what->max_grad_norm > 0 ? 4 : 0;
  if (strcmp(what->optimizer, "sgd") == 0) return 12 + clipping;
  return (strcmp(what->optimizer, "lamb") == 0 ? 40 : 28) + clipping;
}

/* On one GPU a step is bound by its memory, and on several by the links between them. There the
 * measure is NCCL's bus bandwidth: what an allreduce of the model must send from each rank. */
static double gigabytes_a_second(const race *self, int index) {
  const char *key = self->contenders[index]->key;
  double ranks = halay_size(self->what.context);
  double bytes = 2 * sizeof(float) * (ranks - 1) / ranks;
  if (strcmp(key, "memcpy") == 0) bytes = 2 * sizeof(float);
  if (strcmp(key, "step") == 0 && ranks == 1) bytes = update_bytes(&self->what);
  return bytes * (double)self->what.model.parameters / self->median_ms[index] / 1e6;
}

static void print_times(const race *self) {
  bool is_on_gpu = halay_gpu_index(self->what.context) >= 0;
  printf("median of %" PRId64 " steps:\n", self->steps);
  for (int i = 0; i < self->count; i++) {
    const contender *runner = self->contenders[i];
    bool is_bus = halay_size(self->what.context) > 1 && strcmp(runner->key, "memcpy") != 0;
    printf("  %-28s %10.3f ms  %6.2fx", runner->label, self->median_ms[i],
           self->median_ms[i] / self->median_ms[0]);
    if (is_on_gpu)
      printf("  %8.1f GB/s of %s", gigabytes_a_second(self, i), is_bus ? "bus" : "memory");
    printf("\n");
  }
  for (int i = 0; i < self->count; i++) {
    printf("%s%s_ms=%.4f", i > 0 ? " " : "", self->contenders[i]->key, self->median_ms[i]);
    if (is_on_gpu) printf(" %s_gbps=%.4g", self->contenders[i]->key, gigabytes_a_second(self, i));
  }
  printf("\n");
}

static void print_results(const race *self) {
  const trial *what = &self->what;
  halay_memory_report memory = {HALAY_MEMORY_REPORT_DEFAULTS};
  check(halay_optimizer_memory(self->contenders[0]->optimizer, &memory));
  printf("%s: %zu tensor(s), %zu parameter(s)\n", what->model.path, what->model.count,
         what->model.parameters);
  printf("%s, %s; ", what->optimizer, what->strategy);
  print_layout(what->context);
  printf("rank 0 holds %.2f bytes of state a parameter and %.1f MiB of staging\n",
         (double)memory.state_bytes / (double)what->model.parameters,
         (double)memory.staging_bytes / (1 << 20));
  print_times(self);
}

static void enter_contenders(race *self) {
  static const contender_maker cpu_contenders[] = {halay_contender, memcpy_contender,
                                                   plain_contender, flat_loop_contender, NULL};
  const contender_maker *makers =
      halay_gpu_index(self->what.context) >= 0 ? gpu_contenders : cpu_contenders;
  for (int i = 0; makers[i] && (i == 0 || !self->alone); i++) {
    contender *runner = makers[i](&self->what);
    if (runner) self->contenders[self->count++] = runner;
  }
}

int main(int argc, char **argv) {
  race self = {.what = {.optimizer = "adamw", .strategy = "sharded"}, .device = "cpu", .steps = 20};
  const char *path = NULL;
  bool is_understood = parse(argc, argv, &self, &path);
  const char *device = is_understood ? self.device : "cpu";
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device}, &self.what.context));
  check_all(self.what.context, is_understood && workload_read(path, &self.what.model));

  enter_contenders(&self);
  run_race(&self);
  if (halay_rank(self.what.context) == 0) print_results(&self);

  for (int i = 0; i < self.count; i++) self.contenders[i]->destroy(self.contenders[i]);
  workload_free(&self.what.model);
  check(halay_shutdown(self.what.context));
  return EXIT_SUCCESS;
}
