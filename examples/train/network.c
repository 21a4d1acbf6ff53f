#include "examples/train/network.h"

#include "cli/outcome.h"
#include "examples/train/random.h"

#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

network network_create(halay_optimizer *optimizer, const arithmetic *math, int pixels, int classes,
                       int capacity) {
  const int widths[LAYERS + 1] = {pixels, 512, 256, classes};
  size_t rows = (size_t)capacity;
  size_t input_bytes = rows * (size_t)pixels * sizeof(float);
  network self = {.optimizer = optimizer,
                  .math = math,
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
    check(halay_optimizer_add(optimizer, name, HALAY_F32, shape, 2, &dense->weight));
    snprintf(name, sizeof name, "fc%d/bias", i + 1);
    check(halay_optimizer_add(optimizer, name, HALAY_F32, shape, 1, &dense->bias));
  }
  return self;
}

void network_free(network *self) {
  for (int i = 0; i < LAYERS; i++) {
    self->math->release(self->layers[i].output);
    self->math->release(self->layers[i].output_grad);
  }
  self->math->release(self->on_device.inputs);
  self->math->release(self->on_device.labels);
  self->math->release(self->scores);
  free(self->on_host.inputs);
  free(self->on_host.labels);
}

static void randomize(const network *self, halay_param *param, float bound, uint64_t *state) {
  size_t length = (size_t)halay_param_length(param);
  float *values = allocate(length, sizeof *values);
  for (size_t i = 0; i < length; i++) values[i] = bound * random_signed(state);
  check(halay_upload(self->optimizer, halay_param_data(param), values, length * sizeof *values));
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
    /* Later layers' weights may still be on their way. */
    check(halay_param_wait(dense->weight));
    check(halay_param_wait(dense->bias));
    self->math->repeat_row(dense->output, halay_param_data(dense->bias), count, dense->outputs);
    self->math->multiply((product){input_of(self, i),
                                   {halay_param_data(dense->weight), dense->inputs, true},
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
                                   halay_param_grad(dense->weight),
                                   dense->outputs,
                                   dense->inputs,
                                   count,
                                   .adds = false});
    self->math->sum_rows(halay_param_grad(dense->bias), dense->output_grad, count, dense->outputs);
    if (is_last) check(halay_param_ready(dense->bias));
    if (is_last) check(halay_param_ready(dense->weight));
    if (i == 0) break;

    const layer *below = &self->layers[i - 1];
    self->math->multiply((product){{dense->output_grad, dense->outputs, false},
                                   {halay_param_data(dense->weight), dense->inputs, false},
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
  size_t bytes = (size_t)halay_param_length(param) * sizeof(float);
  void *values = allocate(bytes, 1);
  check(halay_download(self->optimizer, values, halay_param_data(param), bytes));
  uint64_t hash = values ? XXH64(values, bytes, seed) : seed;
  free(values);
  return hash;
}

uint64_t network_hash(const network *self) {
  uint64_t hash = 0;
  for (int i = 0; i < LAYERS; i++)
    hash = hash_param(self, self->layers[i].bias, hash_param(self, self->layers[i].weight, hash));
  return hash;
}
