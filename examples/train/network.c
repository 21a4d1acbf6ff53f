#include "examples/train/network.h"

#include "cli/errors.h"
#include "examples/train/random.h"

#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* ---- Tensors. */

static tensor add_tensor(const network *self, const char *name, const int64_t *shape, int ndim) {
  tensor result = {0};
  check(halay_optimizer_add(self->optimizer, name, self->dtype, shape, ndim, &result.param));
  if (self->dtype == HALAY_F32) return result;
  size_t bytes = (size_t)halay_param_length(result.param) * sizeof(float);
  result.fp32_values = self->ops->allocate(bytes);
  result.fp32_grad = self->ops->allocate(bytes);
  return result;
}

static void free_tensor(const network *self, tensor one) {
  self->ops->release(one.fp32_values);
  self->ops->release(one.fp32_grad);
}

static float *values_of(tensor one) {
  return one.fp32_values ? one.fp32_values : halay_param_data(one.param);
}
static float *grad_of(tensor one) {
  return one.fp32_grad ? one.fp32_grad : halay_param_grad(one.param);
}

/* Copies between a 16-bit tensor and its float32 copy. For a float32 tensor `to` equals `from`. */
static void convert(const network *self, tensor one, void *to, const void *from, bool to_16_bit,
                    double scale) {
  int64_t length = halay_param_length(one.param);
  if (to == from) return;
  check(halay_scale(halay_optimizer_context(self->optimizer),
                    (halay_array){to, length, to_16_bit ? self->dtype : HALAY_F32},
                    (halay_array){(void *)from, length, to_16_bit ? HALAY_F32 : self->dtype}, scale,
                    NULL));
}

/* Waits for one tensor only, so that a layer can run while later layers' weights still arrive. */
static void load_values(const network *self, tensor one) {
  check(halay_param_wait(one.param));
  convert(self, one, values_of(one), halay_param_data(one.param), false, 1);
}

static void store_grad(const network *self, tensor one, bool is_last) {
  halay_loss_scale loss = {HALAY_LOSS_SCALE_DEFAULTS};
  check(halay_optimizer_get_loss_scale(self->optimizer, &loss));
  convert(self, one, halay_param_grad(one.param), grad_of(one), true, loss.scale);
  if (is_last) check(halay_param_ready(one.param));
}

/* ---- The network. */

network network_create(halay_optimizer *optimizer, const device_ops *ops, halay_dtype dtype,
                       int pixels, int classes, int capacity) {
  const int widths[LAYERS + 1] = {pixels, 512, 256, classes};
  size_t rows = (size_t)capacity;
  size_t input_bytes = rows * (size_t)pixels * sizeof(float);
  network self = {.optimizer = optimizer,
                  .ops = ops,
                  .dtype = dtype,
                  .capacity = capacity,
                  .on_host = {allocate(input_bytes, 1), allocate(rows, 1)},
                  .on_device = {ops->allocate(input_bytes), ops->allocate(rows)},
                  .sums = ops->allocate(rows * sizeof(metric_sums))};
  for (int i = 0; i < LAYERS; i++) {
    layer *dense = &self.layers[i];
    size_t bytes = rows * (size_t)widths[i + 1] * sizeof(float);
    *dense = (layer){.inputs = widths[i],
                     .outputs = widths[i + 1],
                     .output = ops->allocate(bytes),
                     .output_grad = ops->allocate(bytes)};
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
    self->ops->release(self->layers[i].output);
    self->ops->release(self->layers[i].output_grad);
  }
  self->ops->release(self->on_device.inputs);
  self->ops->release(self->on_device.labels);
  self->ops->release(self->sums);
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

static matrix input_of(const network *self, int index, int count) {
  const float *values = index == 0 ? self->on_device.inputs : self->layers[index - 1].output;
  return (matrix){values, count, self->layers[index].inputs, false};
}

static matrix weight_of(const layer *dense) {
  return (matrix){values_of(dense->weight), dense->outputs, dense->inputs, false};
}

void network_forward(network *self, int count) {
  size_t rows = (size_t)count;
  check(halay_upload(self->optimizer, self->on_device.labels, self->on_host.labels, rows));
  check(halay_upload(self->optimizer, self->on_device.inputs, self->on_host.inputs,
                     rows * (size_t)self->layers[0].inputs * sizeof(float)));
  for (int i = 0; i < LAYERS; i++) {
    const layer *dense = &self->layers[i];
    load_values(self, dense->weight);
    load_values(self, dense->bias);
    self->ops->repeat_row(dense->output, values_of(dense->bias), count, dense->outputs);
    self->ops->gemm(input_of(self, i, count), transposed(weight_of(dense)), 1, dense->output);
    if (i < LAYERS - 1)
      self->ops->relu_mask(dense->output, dense->output, rows * (size_t)dense->outputs);
  }
  const layer *last = &self->layers[LAYERS - 1];
  self->ops->cross_entropy((loss_args){last->output, self->on_device.labels, last->output_grad,
                                       self->sums, count, last->outputs});
}

void network_backward(network *self, int count, bool is_last) {
  for (int i = LAYERS - 1; i >= 0; i--) {
    const layer *dense = &self->layers[i];
    matrix output_grad = {dense->output_grad, count, dense->outputs, false};
    self->ops->gemm(transposed(output_grad), input_of(self, i, count), 0, grad_of(dense->weight));
    self->ops->sum_rows(grad_of(dense->bias), dense->output_grad, count, dense->outputs);
    store_grad(self, dense->bias, is_last);
    store_grad(self, dense->weight, is_last);
    if (i == 0) break;

    const layer *below = &self->layers[i - 1];
    self->ops->gemm(output_grad, weight_of(dense), 0, below->output_grad);
    self->ops->relu_mask(below->output_grad, below->output, (size_t)count * (size_t)below->outputs);
  }
}

metric_sums network_take_metrics(network *self) {
  size_t bytes = (size_t)self->capacity * sizeof(metric_sums);
  metric_sums *sums = allocate(bytes, 1);
  metric_sums total = {0};
  check(halay_download(self->optimizer, sums, self->sums, bytes));
  for (int i = 0; i < self->capacity; i++) {
    total.loss += sums[i].loss;
    total.correct += sums[i].correct;
    sums[i] = (metric_sums){0};
  }
  check(halay_upload(self->optimizer, self->sums, sums, bytes));
  free(sums);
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
