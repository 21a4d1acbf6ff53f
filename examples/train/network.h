/* A classifier with hidden layers of 512 and 256 ReLUs. Its weights and gradients are Halay's. */
#ifndef HALAY_TRAIN_NETWORK_H
#define HALAY_TRAIN_NETWORK_H

#include <halay/halay.h>

enum { LAYERS = 3 };

typedef struct layer {
  int inputs, outputs;
  halay_param *weight, *bias;
  float *output, *output_grad; /* a row for each sample */
} layer;

typedef struct network {
  layer layers[LAYERS];
  float *input; /* the caller fills these two */
  uint8_t *labels;
} network;

/* Sums over samples. */
typedef struct score {
  double loss, correct;
} score;

/* Adds the tensors to the optimizer, and makes room for `capacity` samples at a time. */
network network_create(halay_optimizer *optimizer, int pixels, int classes, int capacity);
void network_free(network *self);

/* Needs the commit. */
void network_randomize(network *self, uint64_t seed);

/* Classifies the first `count` samples, and adds their results to `total`. */
void network_forward(network *self, int count, score *total);
/* Writes the gradient of those samples' summed loss. */
void network_backward(network *self, int count);

uint64_t network_hash(const network *self);

/* BLAS would otherwise take every core of the host on each rank. */
void network_use_threads(int threads);

#endif
