#include "bench/c/allreduce_benchmark.h"

#include "bench/c/timing.h"
#include "cli/errors.h"
#include "cli/flags.h"
#include "cli/topology.h"

#include <inttypes.h>
#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

/* A small allreduce is repeated within each timed sample, because the skew of the barrier before
 * the sample would swamp the time of a single call. */
enum { BYTES_PER_SAMPLE = 1 << 20, MAX_REPEATS = 200 };

typedef struct allreduce_variant {
  variant base;
  halay_context *context;
  const workload *model;
  float *values;
  halay_handle **handles;
  int repeats;
} allreduce_variant;

/* A repeated allreduce gets zeros, because other values would overflow when summed in place. */
static void prepare(variant *base) {
  const allreduce_variant *self = (allreduce_variant *)base;
  for (size_t i = 0; i < self->model->parameters; i++)
    self->values[i] = self->repeats > 1 ? 0 : (float)(i % 256);
}

static halay_op op_for(const workload_tensor *tensor, float *values) {
  return (halay_op){HALAY_OP_DEFAULTS, .name = tensor->name, .output = values,
                    .shape = tensor->shape, .ndim = tensor->ndim};
}

static void reduce_many_with_halay(const allreduce_variant *self) {
  float *values = self->values;
  for (size_t i = 0; i < self->model->count; values += self->model->tensors[i++].length) {
    halay_op op = op_for(&self->model->tensors[i], values);
    check(halay_submit(self->context, &op, 1, &self->handles[i]));
  }
  for (size_t i = 0; i < self->model->count; i++) {
    check(halay_wait(self->handles[i]));
    halay_handle_free(self->handles[i]);
  }
}

static void reduce_with_halay(variant *base) {
  const allreduce_variant *self = (allreduce_variant *)base;
  halay_op only = op_for(&self->model->tensors[0], self->values);
  for (int repeat = 0; repeat < self->repeats; repeat++)
    if (self->model->count == 1)
      check(halay_run(self->context, &only, 1));
    else
      reduce_many_with_halay(self);
}

static void reduce_with_mpi(variant *base) {
  const allreduce_variant *self = (allreduce_variant *)base;
  for (int repeat = 0; repeat < self->repeats; repeat++) {
    float *values = self->values;
    for (size_t i = 0; i < self->model->count; values += self->model->tensors[i++].length)
      MPI_Allreduce(MPI_IN_PLACE, values, (int)self->model->tensors[i].length, MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
  }
}

static bool choose_tensors(const char *path, int64_t bytes, int64_t steps, workload *model) {
  if (!path == !bytes) return fail("give either --bytes or --workload");
  if (steps > MAX_STEPS) return fail("--steps may be at most %d", MAX_STEPS);
  if (bytes % 4 != 0)
    return fail("--bytes is %" PRId64 ", but must be a multiple of 4, the size of a float32",
                bytes);
  if (path && !workload_read(path, model)) return false;
  if (!path) workload_of_one_tensor((size_t)bytes / 4, model);
  for (size_t i = 0; i < model->count; i++)
    if (model->tensors[i].length > INT_MAX)
      return fail("MPI_Allreduce takes at most %d elements", INT_MAX);
  return true;
}

static void run_and_print(halay_context *context, const workload *model, int64_t steps) {
  size_t bytes = model->parameters * sizeof(float);
  int repeats = (int)(BYTES_PER_SAMPLE / (bytes + BYTES_PER_SAMPLE / MAX_REPEATS)) +
                (bytes > BYTES_PER_SAMPLE / 2);
  allreduce_variant halay = {
      {.prepare = prepare, .run = reduce_with_halay}, context, model, allocate(bytes, 1),
      allocate(model->count, sizeof(halay_handle *)), repeats};
  allreduce_variant mpi = halay;
  mpi.base.run = reduce_with_mpi;
  timing times = {.steps = steps, .variants = {&halay.base, &mpi.base}, .count = 2};
  timing_run(&times);
  if (halay_rank(context) == 0) {
    printf("%zu bytes in %zu tensor(s), median of %" PRId64 "; ", bytes, model->count, steps);
    print_topology(context);
    printf("halay_us=%.2f mpi_us=%.2f\n", 1e3 * times.median_ms[0] / repeats,
           1e3 * times.median_ms[1] / repeats);
  }
  free(halay.values);
  free(halay.handles);
}

void allreduce_benchmark(int argc, char **argv) {
  const char *path = NULL;
  int64_t bytes = 0;
  int64_t steps = 30;
  const flag flags[] = {
      {"bytes", "B", "one tensor of this size", .integer = &bytes, .min = 4},
      {"workload", "FILE.tsv", "or a named operation for each tensor of a model", .text = &path},
      {"steps", "K", "how many to time (30)", .integer = &steps, .min = 1},
  };
  const command spec = {
      "Usage: [mpirun -np N] halay-bench allreduce --bytes B|--workload FILE.tsv [--steps K]\n"
      "Times sums of float32 in place, beside an MPI_Allreduce of each tensor.",
      flags, sizeof flags / sizeof flags[0]};
  bool are_flags_valid = flags_parse(&spec, argc, argv);
  halay_context *context = NULL;
  workload model = {0};
  check(halay_init(NULL, &context));
  check_all(context, are_flags_valid && choose_tensors(path, bytes, steps, &model));
  run_and_print(context, &model, steps);
  workload_free(&model);
  check(halay_shutdown(context));
}
