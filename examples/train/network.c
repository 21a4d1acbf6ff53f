#include "examples/train/network.h"

#include "cli/outcome.h"
#include "examples/train/random.h"

#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* ---- Tensors. */

static tensor add_tensor(const network *self, const char *name, const int64_t *shape, int ndim) {
  tensor made = {0};
  check(halay_optimizer_add(self->optimizer, name, self->dtype, shape, ndim, &made.param));
  if (self->dtype == HALAY_F32) return made;
  size_t bytes = (size_t)halay_param_length(made.param) * sizeof(float);
  made.wide_values = self->math->allocate(bytes);
  made.wide_grad = self->math->allocate(bytes);
  return made;
}

static void free_tensor(const network *self, tensor one) {
  self->math->release(one.wide_values);
  self->math->release(one.wide_grad);
}

static float *values_of(tensor one) {
  return one.wide_values ? one.wide_values : halay_param_data(one.param);
}
static float *grad_of(tensor one) {
  return one.wide_grad ? one.wide_grad : halay_param_grad(one.param);
}

static void convert(const network *self, tensor one, void *to, const void *from, bool narrows,
                    double scale) {
  int64_t length = halay_param_length(one.param);
  if (to == from) return;
  check(halay_scale(halay_optimizer_context(self->optimizer),
                    (halay_array){to, length, narrows ? self->dtype : HALAY_F32},
                    (halay_array){(void *)from, length, narrows ? HALAY_F32 : self->dtype}, scale,
                    NULL));
}

/* Later layers' weights may still be on their way. */
static void fetch_values(const network *self, tensor one) {
  check(halay_param_wait(one.param));
  convert(self, one, values_of(one), halay_param_data(one.param), false, 1);
}

static void deliver_grad(const network *self, tensor one, bool is_last) {
  halay_loss_scale loss = {HALAY_LOSS_SCALE_DEFAULTS};
  check(halay_optimizer_get_loss_scale(self->optimizer, &loss));
  convert(self, one, halay_param_grad(one.param), grad_of(one), true, loss.scale);
  if (is_last) check(halay_param_ready(one.param));
}

/* ---- The network. */

network network_create(halay_optimizer *optimizer, const arithmetic *math, halay_dtype dtype,
                       int pixels, int classes, int capacity) {
  const int widths[LAYERS + 1] = {pixels, 512, 256, classes};
  size_t rows = (size_t)capacity;
  size_t input_bytes = rows * (size_t)pixels * sizeof(float);
  network self = {.optimizer = optimizer,
                  .math = math,
                  .dtype = dtype,
                  .capacity = capacity,
                  .on_host = {allocate(input_bytes, 1), allocate(rows, 1)},
                  .on_device = {math->allocate(input_bytes), math->allocate(rows)},
                  .scores = math->allocate(rows * sizeof(score))};
  for (int i = 0; i < LAYERS; i++) {
    layer *dense = &self.layers[i];
    size_t bytes = rows * (size_t)widths[i + 1] * sizeof(float);
    *dense = (layer){.inputs = widths[i],
                     .outputs = widths[i + 1],
                     .output = math->allocate(bytes),
                     .output_grad = math->allocate(bytes)};
    const int64_t shape[] = {dense->outputs, dense->inputs};
    char name[32];
    snprintf(name, sizeof name, "fc%d/weight", i + 1);
    dense->weight = add_tensor(&self, name, shape, 2);
    snprintf(name, sizeof name, "fc%d/bias", i + 1);
    dense->bias = add_tensor(&self, name, shape, 1);
  }
  return self;
}

void network_free(network *self) {
  for (int i = 0; i < LAYERS; i++) {
    free_tensor(self, self->layers[i].weight);
    free_tensor(self, self->layers[i].bias);
    self->math->release(self->layers[i].output);
    self->math->release(self->layers[i].output_grad);
  }
  self->math->release(self->on_device.inputs);
  self->math->release(self->on_device.labels);
  self->math->release(self->scores);
  free(self->on_host.inputs);
  free(self->on_host.labels);
}

static void randomize(const network *self, tensor one, float bound, uint64_t *state) {
  size_t length = (size_t)halay_param_length(one.param);
  float *values = allocate(length, sizeof *values);
  for (size_t i = 0; i < length; i++) values[i] = bound * random_signed(state);
  check(halay_upload(self->optimizer, values_of(one), values, length * sizeof *values));
  convert(self, one, halay_param_data(one.param), values_of(one), true, 1);
  free(values);
}

void network_randomize(network *self, uint64_t seed) {
  for (int i = 0; i < LAYERS; i++) {
    float bound = 1 / sqrtf((float)self->layers[i].inputs);
    randomize(self, self->layers[i].weight, bound, &seed);
    randomize(self, self->layers[i].bias, bound, &seed);
  }
}

static factor input_of(const network *self, int index) {
  const float *values = index == 0 ? self->on_device.inputs : self->layers[index - 1].output;
  return (factor){values, self->layers[index].inputs, false};
}

void network_forward(network *self, int count) {
  size_t rows = (size_t)count;
  check(halay_upload(self->optimizer, self->on_device.labels, self->on_host.labels, rows));
  check(halay_upload(self->optimizer, self->on_device.inputs, self->on_host.inputs,
                     rows * (size_t)self->layers[0].inputs * sizeof(float)));
  for (int i = 0; i < LAYERS; i++) {
    const layer *dense = &self->layers[i];
    fetch_values(self, dense->weight);
    fetch_values(self, dense->bias);
    self->math->repeat_row(dense->output, values_of(dense->bias), count, dense->outputs);
    self->math->multiply((product){input_of(self, i),
                                   {values_of(dense->weight), dense->inputs, true},
                                   dense->output,
                                   count,
                                   dense->outputs,
                                   dense->inputs,
                                   .adds = true});
    if (i < LAYERS - 1)
      self->math->gate(dense->output, dense->output, rows * (size_t)dense->outputs);
  }
  const layer *last = &self->layers[LAYERS - 1];
  self->math->judge((judging){last->output, self->on_device.labels, last->output_grad, self->scores,
                              count, last->outputs});
}

void network_backward(network *self, int count, bool is_last) {
  for (int i = LAYERS - 1; i >= 0; i--) {
    const layer *dense = &self->layers[i];
    self->math->multiply((product){{dense->output_grad, dense->outputs, true},
                                   input_of(self, i),
                                   grad_of(dense->weight),
                                   dense->outputs,
                                   dense->inputs,
                                   count,
                                   .adds = false});
    self->math->sum_rows(grad_of(dense->bias), dense->output_grad, count, dense->outputs);
    deliver_grad(self, dense->bias, is_last);
    deliver_grad(self, dense->weight, is_last);
    if (i == 0) break;

    const layer *below = &self->layers[i - 1];
    self->math->multiply((product){{dense->output_grad, dense->outputs, false},
                                   {values_of(dense->weight), dense->inputs, false},
                                   below->output_grad,
                                   count,
                                   dense->inputs,
                                   dense->outputs,
                                   .adds = false});
    self->math->gate(below->output_grad, below->output, (size_t)count * (size_t)below->outputs);
  }
}

score network_take_score(network *self) {
  size_t bytes = (size_t)self->capacity * sizeof(score);
  score *scores = allocate(bytes, 1);
  score total = {0};
  check(halay_download(self->optimizer, scores, self->scores, bytes));
  for (int i = 0; i < self->capacity; i++) {
    total.loss += scores[i].loss;
    total.correct += scores[i].correct;
    scores[i] = (score){0};
  }
  check(halay_upload(self->optimizer, self->scores, scores, bytes));
  free(scores);
  return total;
}

static uint64_t hash_param(const network *self, const halay_param *param, uint64_t seed) {
  size_t bytes = (size_t)halay_param_length(param) * (self->dtype == HALAY_F32 ? 4 : 2);
  void *values = allocate(bytes, 1);
  check(halay_download(self->optimizer, values, halay_param_data(param), bytes));
  uint64_t hash = values ? XXH64(values, bytes, seed) : seed;
  free(values);
  return hash;
}

uint64_t network_hash(const network *self) {
  uint64_t hash = 0;
  for (int i = 0; i < LAYERS; i++)
    hash = hash_param(self, self->layers[i].bias.param,
                      hash_param(self, self->layers[i].weight.param, hash));
  return hash;
}
