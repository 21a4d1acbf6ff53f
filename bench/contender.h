/* The things that halay-bench times beside each other. */
#ifndef HALAY_BENCH_CONTENDER_H
#define HALAY_BENCH_CONTENDER_H

#include "bench/workload.h"

typedef struct trial {
  halay_context *context;
  workload model;
  const char *optimizer, *strategy;
  halay_dtype dtype;
  halay_compression compression;
  bool adopts, has_dynamic_scale;
  double max_grad_norm; /* 0: no clipping */
  double backward_ms;
} trial;

typedef struct contender contender;

struct contender {
  const char *key, *label;
  /* Writes fresh gradients, as a backward pass would. Not timed. */
  void (*prepare)(contender *self);
  void (*run)(contender *self);
  void (*destroy)(contender *self);
  halay_optimizer *optimizer; /* if it has one */
};

/* Collective. NULL if it does not suit the trial. */
typedef contender *(*contender_maker)(const trial *what);

contender *halay_contender(const trial *what);
/* Halay's step in float32, and without the dynamic scale, where the trial differs in that. */
contender *float32_contender(const trial *what);
contender *unscaled_contender(const trial *what);
/* A backward pass that keeps the core busy, then the step: with each tensor marked ready, or none.
 */
contender *overlapped_contender(const trial *what);
contender *serial_contender(const trial *what);
contender *plain_contender(const trial *what);
contender *memcpy_contender(const trial *what);
/* Only for 2 ranks, on one host with enough shared memory, and no clipping. */
contender *flat_loop_contender(const trial *what);
/* Halay's first, then the copy; NULL ends the list. */
extern const contender_maker gpu_contenders[];

/* Collective. Committed; it adopts the two flat buffers unless they are NULL. */
halay_optimizer *trial_optimizer(const trial *what, halay_context *context, float *weights,
                                 float *grads);

/* What every contender trains with. */
#define BENCH_LR 1e-3F
#define BENCH_WEIGHT_DECAY 0.01F

/* Ordinary-sized numbers, repeating in a way that `salt` shifts. */
static inline void fill(float *values, size_t length, unsigned salt) {
  for (size_t i = 0; i < length; i++)
    values[i] = (float)(((unsigned)i + salt) % 256) * 1e-3F - 0.1275F;
}

#endif
