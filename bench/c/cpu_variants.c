#include "bench/c/cpu_variants.h"

#include "bench/c/flat_loop.h"
#include "cli/errors.h"
#include "cli/stopwatch.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_MPI_COUNT = 1 << 30 };

/* ---- Halay's step. */

typedef struct cpu_step {
  variant base;
  float *weights, *grads; /* flat buffers that the optimizer adopts, or NULL */
  size_t parameters;
  halay_dtype dtype;
  unsigned shift;
  halay_context *single_rank_context; /* only in the MPI_Allreduce baseline */
  double seconds_per_parameter;       /* the length of the simulated backward pass */
  bool sleeps, marks_ready;
} cpu_step;

static void fill_as(halay_dtype dtype, void *values, size_t length, unsigned shift) {
  enum { PIECE = 4096 };
  float piece[PIECE];
  fill(dtype == HALAY_F32 ? values : piece, dtype == HALAY_F32 ? length : PIECE, shift);
  for (size_t at = 0; dtype != HALAY_F32 && at < length; at += PIECE) {
    int64_t count = (int64_t)(length - at < PIECE ? length - at : PIECE);
    check(halay_scale(NULL, (halay_array){(uint16_t *)values + at, count, dtype},
                      (halay_array){piece, count, HALAY_F32}, 1, NULL));
  }
}

static void fill_tensors(const cpu_step *self, void *(*memory_of)(const halay_param *),
                         unsigned shift) {
  for (size_t i = 0; i < halay_optimizer_param_count(self->base.optimizer); i++) {
    const halay_param *param = halay_optimizer_param(self->base.optimizer, i);
    fill_as(self->dtype, memory_of(param), (size_t)halay_param_length(param), shift);
  }
}

static void write_gradients(variant *base) {
  cpu_step *self = (cpu_step *)base;
  fill_tensors(self, halay_param_grad, self->shift += 37);
}

static void step(variant *self) { check(halay_step(self->optimizer, NULL)); }

static void destroy(variant *base) {
  cpu_step *self = (cpu_step *)base;
  check(halay_optimizer_destroy(base->optimizer));
  check(halay_shutdown(self->single_rank_context));
  free(self->weights);
  free(self->grads);
  free(self);
}

static variant *step_variant(const step_config *config, halay_context *context, const char *key,
                             const char *label) {
  cpu_step *self = allocate(1, sizeof *self);
  *self = (cpu_step){.base = {key, label, write_gradients, step, destroy, NULL},
                     .parameters = config->model.parameters,
                     .dtype = config->dtype,
                     .shift = (unsigned)halay_rank(config->context)};
  if (config->adopts) {
    self->weights = allocate(self->parameters, sizeof(float));
    self->grads = allocate(self->parameters, sizeof(float));
  }
  self->base.optimizer = create_optimizer(config, context, self->weights, self->grads);
  fill_tensors(self, halay_param_data, 0);
  return &self->base;
}

/* ---- The step after a simulated backward pass. */

static double thread_seconds(void) {
  struct timespec used;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

/* This counts CPU time, so it takes longer if Halay's background thread shares the core. */
static void compute_for(double seconds) {
  volatile double total = 0;
  for (double end = thread_seconds() + seconds; thread_seconds() < end;)
    for (int i = 0; i < 1000; i++) total = total * 0.5 + 1;
}

static void sleep_for(double seconds) {
  time_t whole = (time_t)seconds;
  nanosleep(&(struct timespec){whole, (long)(1e9 * (seconds - (double)whole))}, NULL);
}

static void backward_and_step(variant *base) {
  const cpu_step *self = (cpu_step *)base;
  for (size_t i = halay_optimizer_param_count(base->optimizer); i-- > 0;) {
    halay_param *param = halay_optimizer_param(base->optimizer, i);
    double seconds = self->seconds_per_parameter * (double)halay_param_length(param);
    (self->sleeps ? sleep_for : compute_for)(seconds);
    if (self->marks_ready) check(halay_param_ready(param));
  }
  step(base);
}

static variant *backward_variant(const step_config *config, bool marks_ready, const char *key,
                                 const char *label) {
  cpu_step *self = (cpu_step *)step_variant(config, config->context, key, label);
  self->seconds_per_parameter = config->backward_ms / 1e3 / (double)config->model.parameters;
  self->sleeps = config->backward_sleeps;
  self->marks_ready = marks_ready;
  self->base.run = backward_and_step;
  return &self->base;
}

/* ---- MPI_Allreduce of one flat buffer, after which each rank updates the whole model. */

static void allreduce_and_step(variant *base) {
  cpu_step *self = (cpu_step *)base;
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (size_t at = 0; at < self->parameters; at += MAX_MPI_COUNT) {
    size_t count = self->parameters - at < MAX_MPI_COUNT ? self->parameters - at : MAX_MPI_COUNT;
    MPI_Allreduce(MPI_IN_PLACE, self->grads + at, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  check(halay_set_sample_weight(base->optimizer, ranks));
  step(base);
}

static variant *mpi_allreduce_variant(step_config config) {
  halay_options options = {HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(MPI_COMM_SELF),
                           .threads = halay_thread_count(config.context)};
  halay_context *context = NULL;
  check(halay_init(&options, &context));
  config.adopts = true;
  cpu_step *self =
      (cpu_step *)step_variant(&config, context, "plain", "MPI_Allreduce, then update");
  self->single_rank_context = context;
  self->base.run = allreduce_and_step;
  return &self->base;
}

/* ---- A memcpy of the model on each rank, which measures the machine's memory bandwidth. */

typedef struct host_copy {
  variant base;
  float *from, *to;
  size_t length;
} host_copy;

static void prepare_copy(variant *base) {
  fill(((host_copy *)base)->from, ((host_copy *)base)->length, 0);
}

static void run_copy(variant *base) {
  const host_copy *self = (host_copy *)base;
  memcpy(self->to, self->from, self->length * sizeof(float));
}

static void destroy_copy(variant *base) {
  free(((host_copy *)base)->from);
  free(((host_copy *)base)->to);
  free(base);
}

static variant *memcpy_variant(size_t length) {
  host_copy *self = allocate(1, sizeof *self);
  *self = (host_copy){
      .base = {"memcpy", "memcpy of the model", prepare_copy, run_copy, destroy_copy, NULL},
      .from = allocate(length, sizeof(float)),
      .to = allocate(length, sizeof(float)),
      .length = length};
  return &self->base;
}

/* ---- The choice of baselines. */

void add_cpu_variants(const step_config *config, timing *times) {
  halay_context *context = config->context;
  timing_add(times, step_variant(config, context, "step", "Halay's step"));
  if (config->no_baselines) return;
  if (config->backward_ms > 0) {
    timing_add(times, backward_variant(config, false, "serial", "backward, then step"));
    timing_add(times, backward_variant(config, true, "overlapped", "backward, marking, and step"));
    return;
  }
  bool uses_16_bits = config->dtype != HALAY_F32 || config->compression;
  if (uses_16_bits) {
    step_config float32 = *config;
    float32.dtype = HALAY_F32;
    float32.compression = HALAY_COMPRESS_NONE;
    timing_add(times, step_variant(&float32, context, "fp32", "the same in float32"));
  }
  if (config->has_dynamic_scale) {
    step_config unscaled = *config;
    unscaled.has_dynamic_scale = false;
    timing_add(times, step_variant(&unscaled, context, "unscaled", "the same with no loss scale"));
  }
  timing_add(times, memcpy_variant(config->model.parameters));
  if (uses_16_bits || config->has_dynamic_scale) return;
  timing_add(times, mpi_allreduce_variant(*config));
  add_flat_loop_variant(config, times);
}
