/* Softmax and cross-entropy, for the CPU and the GPU. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

typedef struct metric_sums {
  double loss, correct;
} metric_sums;

/* Each array has a row for each of the `count` samples. */
typedef struct loss_args {
  const float *logits;
  const uint8_t *labels;
  float *grads;      /* gets the gradient of the loss with respect to the logits */
  metric_sums *sums; /* each sample's loss and correctness are added to its entry */
  int count, classes;
} loss_args;

#ifdef __CUDACC__
__device__
#endif
    static inline void
    sample_cross_entropy(loss_args batch, size_t sample) {
  const float *logits = batch.logits + sample * (size_t)batch.classes;
  float *grad = batch.grads + sample * (size_t)batch.classes;
  int label = batch.labels[sample];
  int best = 0;
  for (int i = 1; i < batch.classes; i++)
    if (logits[i] > logits[best]) best = i;
  float sum = 0;
  for (int i = 0; i < batch.classes; i++) sum += grad[i] = expf(logits[i] - logits[best]);
  for (int i = 0; i < batch.classes; i++) grad[i] = grad[i] / sum - (float)(i == label);
  batch.sums[sample].loss += logf(sum) + logits[best] - logits[label];
  batch.sums[sample].correct += best == label;
}
