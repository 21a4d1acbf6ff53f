/* Halay's own step, and the plain way: MPI_Allreduce, then Halay's update on every rank. */
#include "bench/c/variant.h"

#include "cli/outcome.h"
#include "cli/stopwatch.h"

#include <math.h>
#include <mpi.h>
#include <stdlib.h>

enum { MAX_MPI_COUNT = 1 << 30 };

typedef struct cpu_step {
  variant base;
  float *weights, *grads; /* one flat buffer each, if the optimizer adopts them */
  size_t parameters;
  halay_context *single_rank_context;
  double spins_per_parameter; /* of the backward pass */
  bool marks_ready;
  halay_dtype dtype;
  unsigned shift;
} cpu_step;

static bool add_tensors(halay_optimizer *optimizer, const step_config *config, float *weights,
                        float *grads) {
  const workload *model = &config->model;
  for (size_t i = 0, at = 0; i < model->count; at += model->tensors[i++].length) {
    const workload_tensor *tensor = &model->tensors[i];
    halay_status status =
        weights ? halay_optimizer_adopt(optimizer, tensor->name, HALAY_F32, tensor->shape,
                                        tensor->ndim, weights + at, grads + at, NULL)
                : halay_optimizer_add(optimizer, tensor->name, config->dtype, tensor->shape,
                                      tensor->ndim, NULL);
    if (status != HALAY_OK)
      return refuse("%s, line %zu: %s", model->path, tensor->line, halay_last_error());
  }
  return true;
}

halay_optimizer *create_optimizer(const step_config *config, halay_context *context, float *weights,
                                  float *grads) {
  halay_optimizer *optimizer = NULL;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = config->strategy,
                                     .compression = config->compression};
  check(halay_optimizer_create(context, config->optimizer, &options, &optimizer));
  check(halay_optimizer_set(optimizer, "lr", BENCH_LR));
  check(halay_optimizer_set(optimizer, "weight_decay", BENCH_WEIGHT_DECAY));
  check(halay_optimizer_set(optimizer, "max_grad_norm", config->max_grad_norm));
  if (config->has_dynamic_scale)
    check(halay_optimizer_set_loss_scale(
        optimizer,
        &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC, .scale = 1}));
  check_all(config->context, add_tensors(optimizer, config, weights, grads));
  check_all(config->context, halay_optimizer_commit(optimizer) == HALAY_OK);
  return optimizer;
}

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

static void destroy(variant *base) {
  cpu_step *self = (cpu_step *)base;
  check(halay_optimizer_destroy(base->optimizer));
  check(halay_shutdown(self->single_rank_context));
  free(self->weights);
  free(self->grads);
  free(self);
}

static cpu_step *create_cpu_step(const step_config *config, halay_context *context, bool adopts) {
  cpu_step *self = allocate(1, sizeof *self);
  *self = (cpu_step){.base = {.prepare = write_gradients, .destroy = destroy},
                     .parameters = config->model.parameters,
                     .dtype = config->dtype,
                     .shift = (unsigned)halay_rank(config->context)};
  if (adopts) {
    self->weights = allocate(self->parameters, sizeof(float));
    self->grads = allocate(self->parameters, sizeof(float));
  }
  self->base.optimizer = create_optimizer(config, context, self->weights, self->grads);
  fill_tensors(self, halay_param_data, 0);
  return self;
}

variant *halay_variant(const step_config *config) {
  variant *result = &create_cpu_step(config, config->context, config->adopts)->base;
  result->key = "step";
  result->label = "Halay's step";
  result->run = step;
  return result;
}

static step_config in_float32(const step_config *config) {
  step_config float32 = *config;
  float32.dtype = HALAY_F32;
  float32.compression = HALAY_COMPRESS_NONE;
  return float32;
}

static variant *labelled_step(step_config changed, const char *key, const char *label) {
  variant *result = halay_variant(&changed);
  result->key = key;
  result->label = label;
  return result;
}

variant *float32_variant(const step_config *config) {
  if (config->dtype == HALAY_F32 && !config->compression) return NULL;
  return labelled_step(in_float32(config), "fp32", "the same in float32");
}

variant *unscaled_variant(const step_config *config) {
  step_config unscaled = *config;
  unscaled.has_dynamic_scale = false;
  return config->has_dynamic_scale
             ? labelled_step(unscaled, "unscaled", "the same with no loss scale")
             : NULL;
}

static void spin(double count) {
  volatile double total = 0;
  for (int64_t i = 0; i < (int64_t)count; i++) total = total * 0.5 + 1;
}

/* Work rather than waiting, so that any time that Halay's thread takes from it shows. */
static void backward_and_step(variant *base) {
  const cpu_step *self = (cpu_step *)base;
  for (size_t i = halay_optimizer_param_count(base->optimizer); i-- > 0;) {
    halay_param *param = halay_optimizer_param(base->optimizer, i);
    spin(self->spins_per_parameter * (double)halay_param_length(param));
    if (self->marks_ready) check(halay_param_ready(param));
  }
  step(base);
}

static double spins_per_millisecond(void) {
  static double fastest;
  for (int left = fastest > 0 ? 0 : 20; left > 0; left--) {
    stopwatch watch = stopwatch_start();
    spin(1e6);
    fastest = fmax(fastest, 1e3 / stopwatch_lap(&watch));
  }
  return fastest;
}

static variant *with_backward(const step_config *config, bool marks_ready, const char *key,
                              const char *label) {
  cpu_step *self = (cpu_step *)labelled_step(*config, key, label);
  self->spins_per_parameter =
      config->backward_ms * spins_per_millisecond() / (double)config->model.parameters;
  self->marks_ready = marks_ready;
  self->base.run = backward_and_step;
  return &self->base;
}

variant *overlapped_variant(const step_config *config) {
  return with_backward(config, true, "overlapped", "backward, marking, and step");
}
variant *serial_variant(const step_config *config) {
  return with_backward(config, false, "serial", "backward, then step");
}

variant *mpi_allreduce_variant(const step_config *config) {
  step_config float32 = in_float32(config);
  halay_options options = {HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(MPI_COMM_SELF),
                           .threads = halay_thread_count(config->context)};
  halay_context *context = NULL;
  check(halay_init(&options, &context));
  cpu_step *self = create_cpu_step(&float32, context, true);
  self->single_rank_context = context;
  self->base.key = "plain";
  self->base.label = "MPI_Allreduce, then update";
  self->base.run = allreduce_and_step;
  return &self->base;
}
