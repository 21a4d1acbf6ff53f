/* Softmax and cross-entropy, for the CPU and the GPU. */
#ifndef HALAY_TRAIN_JUDGE_H
#define HALAY_TRAIN_JUDGE_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

/* Sums over samples. */
typedef struct score {
  double loss, correct;
} score;

/* Each has a row for each sample. */
typedef struct judging {
  const float *logits;
  const uint8_t *labels;
  float *grads;  /* of the loss */
  score *scores; /* added to */
  int count, classes;
} judging;

#ifdef __CUDACC__
__device__
#endif
    static inline void
    judge_sample(judging batch, size_t sample) {
  const float *logits = batch.logits + sample * (size_t)batch.classes;
  float *grad = batch.grads + sample * (size_t)batch.classes;
  int label = batch.labels[sample];
  int best = 0;
  for (int i = 1; i < batch.classes; i++)
    if (logits[i] > logits[best]) best = i;
  float sum = 0;
  for (int i = 0; i < batch.classes; i++) sum += grad[i] = expf(logits[i] - logits[best]);
  for (int i = 0; i < batch.classes; i++) grad[i] = grad[i] / sum - (float)(i == label);
  batch.scores[sample].loss += logf(sum) + logits[best] - logits[label];
  batch.scores[sample].correct += best == label;
}

#endif
