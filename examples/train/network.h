/* A classifier with hidden layers of 512 and 256 ReLUs. Its weights and gradients are Halay's. */
#ifndef HALAY_TRAIN_NETWORK_H
#define HALAY_TRAIN_NETWORK_H

#include "examples/train/device_ops.h"

enum { LAYERS = 3 };

/* The arithmetic is float32, so a 16-bit tensor has copies in that type. */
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
  sample_batch on_host; /* the caller fills this */
  sample_batch on_device;
  metric_sums *sums; /* for each place in a batch, so that no batch waits to be scored */
} network;

/* Adds the tensors to the optimizer, and makes room for `capacity` samples at a time. */
network network_create(halay_optimizer *optimizer, const device_ops *ops, halay_dtype dtype,
                       int pixels, int classes, int capacity);
void network_free(network *self);

/* Needs the commit. */
void network_randomize(network *self, uint64_t seed);

/* Classifies and scores the first `count` samples. */
void network_forward(network *self, int count);
/* Writes the gradient of those samples' summed loss, times the loss scale. `is_last` is for a
 * step's last micro-batch. */
void network_backward(network *self, int count, bool is_last);
/* The metric_sums since the previous call. */
metric_sums network_take_metrics(network *self);

uint64_t network_hash(const network *self);

#endif
