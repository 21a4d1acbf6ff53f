#include "examples/train/network.h"

#include "cli/outcome.h"
#include "examples/train/random.h"

#include <cblas.h>
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

network network_create(halay_optimizer *optimizer, int pixels, int classes, int capacity) {
  const int widths[LAYERS + 1] = {pixels, 512, 256, classes};
  network self = {.input = allocate((size_t)capacity * (size_t)pixels, sizeof(float)),
                  .labels = allocate((size_t)capacity, sizeof(uint8_t))};
  for (int i = 0; i < LAYERS; i++) {
    layer *dense = &self.layers[i];
    size_t values = (size_t)capacity * (size_t)widths[i + 1];
    *dense = (layer){.inputs = widths[i],
                     .outputs = widths[i + 1],
                     .output = allocate(values, sizeof(float)),
                     .output_grad = allocate(values, sizeof(float))};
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
    free(self->layers[i].output);
    free(self->layers[i].output_grad);
  }
  free(self->input);
  free(self->labels);
}

static void randomize(halay_param *param, float bound, uint64_t *state) {
  float *values = halay_param_data(param);
  int64_t length = halay_param_length(param);
  for (int64_t i = 0; i < length; i++) values[i] = bound * random_signed(state);
}

void network_randomize(network *self, uint64_t seed) {
  for (int i = 0; i < LAYERS; i++) {
    float bound = 1 / sqrtf((float)self->layers[i].inputs);
    randomize(self->layers[i].weight, bound, &seed);
    randomize(self->layers[i].bias, bound, &seed);
  }
}

static const float *input_of(const network *self, int index) {
  return index == 0 ? self->input : self->layers[index - 1].output;
}

/* Softmax and cross-entropy for one sample, with the loss's gradient. */
static void judge(const float *logits, int classes, int label, float *grad, score *total) {
  int best = 0;
  for (int i = 1; i < classes; i++)
    if (logits[i] > logits[best]) best = i;
  float sum = 0;
  for (int i = 0; i < classes; i++) sum += grad[i] = expf(logits[i] - logits[best]);
  for (int i = 0; i < classes; i++) grad[i] = grad[i] / sum - (float)(i == label);
  total->loss += logf(sum) + logits[best] - logits[label];
  total->correct += best == label;
}

void network_forward(network *self, int count, score *total) {
  for (int i = 0; i < LAYERS; i++) {
    const layer *dense = &self->layers[i];
    size_t width = (size_t)dense->outputs;
    for (size_t row = 0; row < (size_t)count; row++)
      memcpy(dense->output + row * width, halay_param_data(dense->bias), width * sizeof(float));
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, count, dense->outputs, dense->inputs, 1,
                input_of(self, i), dense->inputs, halay_param_data(dense->weight), dense->inputs, 1,
                dense->output, dense->outputs);
    if (i == LAYERS - 1) break;
    for (size_t at = 0; at < (size_t)count * width; at++)
      dense->output[at] = dense->output[at] < 0 ? 0 : dense->output[at];
  }
  const layer *last = &self->layers[LAYERS - 1];
  for (size_t row = 0; row < (size_t)count; row++) {
    size_t at = row * (size_t)last->outputs;
    judge(last->output + at, last->outputs, self->labels[row], last->output_grad + at, total);
  }
}

void network_backward(network *self, int count) {
  for (int i = LAYERS - 1; i >= 0; i--) {
    const layer *dense = &self->layers[i];
    size_t width = (size_t)dense->outputs;
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, dense->outputs, dense->inputs, count, 1,
                dense->output_grad, dense->outputs, input_of(self, i), dense->inputs, 0,
                halay_param_grad(dense->weight), dense->inputs);
    float *bias_grad = halay_param_grad(dense->bias);
    memset(bias_grad, 0, width * sizeof(float));
    for (size_t row = 0; row < (size_t)count; row++)
      for (size_t unit = 0; unit < width; unit++)
        bias_grad[unit] += dense->output_grad[row * width + unit];
    if (i == 0) break;

    const layer *below = &self->layers[i - 1];
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, count, dense->inputs, dense->outputs, 1,
                dense->output_grad, dense->outputs, halay_param_data(dense->weight), dense->inputs,
                0, below->output_grad, dense->inputs);
    for (size_t at = 0; at < (size_t)count * (size_t)below->outputs; at++) {
      float grad = below->output_grad[at];
      below->output_grad[at] = below->output[at] > 0 ? grad : 0;
    }
  }
}

static uint64_t hash_param(const halay_param *param, uint64_t seed) {
  const float *values = halay_param_data(param);
  return values ? XXH64(values, (size_t)halay_param_length(param) * sizeof *values, seed) : seed;
}

uint64_t network_hash(const network *self) {
  uint64_t hash = 0;
  for (int i = 0; i < LAYERS; i++)
    hash = hash_param(self->layers[i].bias, hash_param(self->layers[i].weight, hash));
  return hash;
}

void network_use_threads(int threads) {
  /* CBLAS has no such call, so use OpenBLAS's if that is the BLAS that was loaded. */
  void (*set_threads)(int) = NULL;
  *(void **)&set_threads = dlsym(RTLD_DEFAULT, "openblas_set_num_threads");
  if (set_threads) set_threads(threads);
}
