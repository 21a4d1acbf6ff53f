/* The things that halay-bench times beside each other. */
#ifndef HALAY_BENCH_VARIANT_H
#define HALAY_BENCH_VARIANT_H

#include "bench/c/workload.h"

typedef struct step_config {
  halay_context *context;
  workload model;
  const char *optimizer, *strategy;
  halay_dtype dtype;
  halay_compression compression;
  bool adopts, has_dynamic_scale;
  double max_grad_norm; /* 0: no clipping */
  double backward_ms;
} step_config;

typedef struct variant variant;

struct variant {
  const char *key, *label;
  /* Writes fresh gradients, as a backward pass would. Not timed. */
  void (*prepare)(variant *self);
  void (*run)(variant *self);
  void (*destroy)(variant *self);
  halay_optimizer *optimizer; /* if it has one */
};

/* Collective. NULL if it does not suit the step_config. */
typedef variant *(*variant_factory)(const step_config *config);

variant *halay_variant(const step_config *config);
/* Halay's step in float32, and without the dynamic scale, where the step_config differs in that. */
variant *float32_variant(const step_config *config);
variant *unscaled_variant(const step_config *config);
/* A backward pass that keeps the core busy, then the step: with each tensor marked ready, or none.
 */
variant *overlapped_variant(const step_config *config);
variant *serial_variant(const step_config *config);
variant *mpi_allreduce_variant(const step_config *config);
variant *memcpy_variant(const step_config *config);
/* Only for 2 ranks, on one host with enough shared memory, and no clipping. */
variant *flat_loop_variant(const step_config *config);
/* Halay's first, then the copy; NULL ends the list. */
extern const variant_factory gpu_variants[];

/* Collective. Committed; it adopts the two flat buffers unless they are NULL. */
halay_optimizer *create_optimizer(const step_config *config, halay_context *context, float *weights,
                                  float *grads);

/* What every variant trains with. */
#define BENCH_LR 1e-3F
#define BENCH_WEIGHT_DECAY 0.01F

/* Ordinary-sized numbers, repeating in a way that `shift` shifts. */
static inline void fill(float *values, size_t length, unsigned shift) {
  for (size_t i = 0; i < length; i++)
    values[i] = (float)(((unsigned)i + shift) % 256) * 1e-3F - 0.1275F;
}

#endif
