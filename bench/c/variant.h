/* A variant is one of the things that halay-bench times: Halay's own call, or a baseline. */
#pragma once

#include "bench/c/workload.h"

/* Every variant uses the same hyperparameters. */
#define BENCH_LR 1e-3F
#define BENCH_WEIGHT_DECAY 0.01F

/* What the flags of `halay-bench step` ask for. */
typedef struct step_config {
  halay_context *context;
  workload model;
  const char *optimizer, *strategy;
  halay_dtype dtype;
  halay_compression compression;
  bool adopts, has_dynamic_scale, no_baselines, backward_sleeps;
  double max_grad_norm; /* 0 means no clipping */
  double backward_ms;
} step_config;

/* Each kind of variant has this struct as its first field. */
typedef struct variant {
  const char *key;                       /* the last line of output calls the time KEY_ms */
  const char *label;                     /* for the table above that line */
  void (*prepare)(struct variant *self); /* writes new inputs, untimed, before each run */
  void (*run)(struct variant *self);
  void (*destroy)(struct variant *self);
  halay_optimizer *optimizer; /* NULL in a baseline that does not use Halay */
} variant;

/* Collective. Returns a committed optimizer with the workload's tensors. They lie end to end in
 * `weights` and `grads`, or in Halay's memory if those are NULL. */
halay_optimizer *create_optimizer(const step_config *config, halay_context *context, float *weights,
                                  float *grads);

/* Writes a repeating pattern of small, normal floats. `shift` says where the pattern starts. */
static inline void fill(float *values, size_t length, unsigned shift) {
  for (size_t i = 0; i < length; i++)
    values[i] = (float)(((unsigned)i + shift) % 256) * 1e-3F - 0.1275F;
}
