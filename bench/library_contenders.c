/* Halay's own step, and the plain way: MPI_Allreduce, then Halay's update on every rank. */
#include "bench/contender.h"

#include "cli/outcome.h"
#include "cli/stopwatch.h"

#include <math.h>
#include <mpi.h>
#include <stdlib.h>

enum { MAX_MPI_COUNT = 1 << 30 };

typedef struct stepper {
  contender base;
  float *weights, *grads; /* one flat buffer each, if the optimizer adopts them */
  size_t parameters;
  halay_context *lone_context;
  double sums_a_parameter; /* of the backward pass */
  bool marks_ready;
  halay_dtype dtype;
  unsigned salt;
} stepper;

static bool add_tensors(halay_optimizer *optimizer, const trial *what, float *weights,
                        float *grads) {
  const workload *model = &what->model;
  for (size_t i = 0, at = 0; i < model->count; at += model->tensors[i++].length) {
    const workload_tensor *tensor = &model->tensors[i];
    halay_status status =
        weights ? halay_optimizer_adopt(optimizer, tensor->name, HALAY_F32, tensor->shape,
                                        tensor->ndim, weights + at, grads + at, NULL)
                : halay_optimizer_add(optimizer, tensor->name, what->dtype, tensor->shape,
                                      tensor->ndim, NULL);
    if (status != HALAY_OK)
      return refuse("%s, line %zu: %s", model->path, tensor->line, halay_last_error());
  }
  return true;
}

halay_optimizer *trial_optimizer(const trial *what, halay_context *context, float *weights,
                                 float *grads) {
  halay_optimizer *optimizer = NULL;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = what->strategy,
                                     .compression = what->compression};
  check(halay_optimizer_create(context, what->optimizer, &options, &optimizer));
  check(halay_optimizer_set(optimizer, "lr", BENCH_LR));
  check(halay_optimizer_set(optimizer, "weight_decay", BENCH_WEIGHT_DECAY));
  check(halay_optimizer_set(optimizer, "max_grad_norm", what->max_grad_norm));
  if (what->has_dynamic_scale)
    check(halay_optimizer_set_loss_scale(
        optimizer,
        &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC, .scale = 1}));
  check_all(what->context, add_tensors(optimizer, what, weights, grads));
  check_all(what->context, halay_optimizer_commit(optimizer) == HALAY_OK);
  return optimizer;
}

static void fill_as(halay_dtype dtype, void *values, size_t length, unsigned salt) {
  enum { PIECE = 4096 };
  float piece[PIECE];
  fill(dtype == HALAY_F32 ? values : piece, dtype == HALAY_F32 ? length : PIECE, salt);
  for (size_t at = 0; dtype != HALAY_F32 && at < length; at += PIECE) {
    int64_t count = (int64_t)(length - at < PIECE ? length - at : PIECE);
    check(halay_scale(NULL, (halay_array){(uint16_t *)values + at, count, dtype},
                      (halay_array){piece, count, HALAY_F32}, 1, NULL));
  }
}

static void fill_tensors(const stepper *self, void *(*memory_of)(const halay_param *),
                         unsigned salt) {
  for (size_t i = 0; i < halay_optimizer_param_count(self->base.optimizer); i++) {
    const halay_param *param = halay_optimizer_param(self->base.optimizer, i);
    fill_as(self->dtype, memory_of(param), (size_t)halay_param_length(param), salt);
  }
}

static void write_gradients(contender *base) {
  stepper *self = (stepper *)base;
  fill_tensors(self, halay_param_grad, self->salt += 37);
}

static void step(contender *self) { check(halay_step(self->optimizer, NULL)); }

static void allreduce_and_step(contender *base) {
  stepper *self = (stepper *)base;
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (size_t at = 0; at < self->parameters; at += MAX_MPI_COUNT) {
    size_t count = self->parameters - at < MAX_MPI_COUNT ? self->parameters - at : MAX_MPI_COUNT;
    MPI_Allreduce(MPI_IN_PLACE, self->grads + at, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  check(halay_set_sample_weight(base->optimizer, ranks));
  step(base);
}

static void destroy(contender *base) {
  stepper *self = (stepper *)base;
  check(halay_optimizer_destroy(base->optimizer));
  check(halay_shutdown(self->lone_context));
  free(self->weights);
  free(self->grads);
  free(self);
}

static stepper *make_stepper(const trial *what, halay_context *context, bool adopts) {
  stepper *self = allocate(1, sizeof *self);
  *self = (stepper){.base = {.prepare = write_gradients, .destroy = destroy},
                    .parameters = what->model.parameters,
                    .dtype = what->dtype,
                    .salt = (unsigned)halay_rank(what->context)};
  if (adopts) {
    self->weights = allocate(self->parameters, sizeof(float));
    self->grads = allocate(self->parameters, sizeof(float));
  }
  self->base.optimizer = trial_optimizer(what, context, self->weights, self->grads);
  fill_tensors(self, halay_param_data, 0);
  return self;
}

contender *halay_contender(const trial *what) {
  contender *made = &make_stepper(what, what->context, what->adopts)->base;
  made->key = "step";
  made->label = "Halay's step";
  made->run = step;
  return made;
}

static trial in_float32(const trial *what) {
  trial plain = *what;
  plain.dtype = HALAY_F32;
  plain.compression = HALAY_COMPRESS_NONE;
  return plain;
}

static contender *variant(trial changed, const char *key, const char *label) {
  contender *made = halay_contender(&changed);
  made->key = key;
  made->label = label;
  return made;
}

contender *float32_contender(const trial *what) {
  if (what->dtype == HALAY_F32 && !what->compression) return NULL;
  return variant(in_float32(what), "fp32", "the same in float32");
}

contender *unscaled_contender(const trial *what) {
  trial unscaled = *what;
  unscaled.has_dynamic_scale = false;
  return what->has_dynamic_scale ? variant(unscaled, "unscaled", "the same with no loss scale")
                                 : NULL;
}

static void add_up(double count) {
  volatile double total = 0;
  for (int64_t i = 0; i < (int64_t)count; i++) total = total * 0.5 + 1;
}

/* Work rather than waiting, so that any time that Halay's thread takes from it shows. */
static void backward_and_step(contender *base) {
  const stepper *self = (stepper *)base;
  for (size_t i = halay_optimizer_param_count(base->optimizer); i-- > 0;) {
    halay_param *param = halay_optimizer_param(base->optimizer, i);
    add_up(self->sums_a_parameter * (double)halay_param_length(param));
    if (self->marks_ready) check(halay_param_ready(param));
  }
  step(base);
}

static double sums_a_millisecond(void) {
  static double fastest;
  for (int left = fastest > 0 ? 0 : 20; left > 0; left--) {
    stopwatch watch = stopwatch_start();
    add_up(1e6);
    fastest = fmax(fastest, 1e3 / stopwatch_lap(&watch));
  }
  return fastest;
}

static contender *with_backward(const trial *what, bool marks_ready, const char *key,
                                const char *label) {
  stepper *self = (stepper *)variant(*what, key, label);
  self->sums_a_parameter =
      what->backward_ms * sums_a_millisecond() / (double)what->model.parameters;
  self->marks_ready = marks_ready;
  self->base.run = backward_and_step;
  return &self->base;
}

contender *overlapped_contender(const trial *what) {
  return with_backward(what, true, "overlapped", "backward, marking, and step");
}
contender *serial_contender(const trial *what) {
  return with_backward(what, false, "serial", "backward, then step");
}

contender *plain_contender(const trial *what) {
  trial plain = in_float32(what);
  halay_options options = {HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(MPI_COMM_SELF),
                           .threads = halay_thread_count(what->context)};
  halay_context *context = NULL;
  check(halay_init(&options, &context));
  stepper *self = make_stepper(&plain, context, true);
  self->lone_context = context;
  self->base.key = "plain";
  self->base.label = "MPI_Allreduce, then update";
  self->base.run = allreduce_and_step;
  return &self->base;
}
