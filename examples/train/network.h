/* A classifier with hidden layers of 512 and 256 ReLUs. Halay owns its weights and gradients. */
#pragma once

#include "examples/train/device_ops.h"

enum { LAYERS = 3 };

/* The network computes in float32, so a 16-bit tensor also has float32 copies. */
typedef struct tensor {
  halay_param *param;
  float *fp32_values, *fp32_grad;
} tensor;

typedef struct layer {
  int inputs, outputs;
  tensor weight, bias;
  float *output, *output_grad; /* a row for each sample */
} layer;

typedef struct sample_batch {
  float *inputs;
  uint8_t *labels;
} sample_batch;

typedef struct network {
  halay_optimizer *optimizer;
  const device_ops *ops;
  halay_dtype dtype;
  int capacity;
  layer layers[LAYERS];
  sample_batch on_host; /* the caller fills this before network_forward */
  sample_batch on_device;
  metric_sums *sums; /* one for each row of a batch, kept on the device so that no batch waits */
} network;

/* Adds the tensors to the optimizer, and makes room for `capacity` samples at a time. */
network network_create(halay_optimizer *optimizer, const device_ops *ops, halay_dtype dtype,
                       int pixels, int classes, int capacity);
void network_free(network *self);

/* Call this after halay_optimizer_commit. */
void network_randomize(network *self, uint64_t seed);

/* Classifies the first `count` samples of `on_host`, and adds their metrics to `sums`. */
void network_forward(network *self, int count);
/* Writes the gradient of the last forward pass's summed loss, times the loss scale. In a step's
 * last micro-batch, `is_last` marks each tensor ready as soon as its gradient is written. */
void network_backward(network *self, int count, bool is_last);
/* Returns the metrics summed over all samples since the previous call. */
metric_sums network_take_metrics(network *self);

uint64_t network_hash(const network *self);
