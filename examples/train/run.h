/* The state of a training run, and its set-up. */
#pragma once

#include "examples/train/config.h"
#include "examples/train/dataset.h"
#include "examples/train/network.h"
#include "examples/train/reporter.h"

typedef struct run {
  train_config config;
  dataset data;
  network model;
  halay_context *context;
  halay_optimizer *optimizer;
  halay_sampler *train_sampler, *test_sampler;
  halay_checkpoints *checkpoints; /* NULL without --checkpoint or --snapshot-every */
  halay_callbacks *callbacks;
  reporter *reporter; /* NULL except on rank 0 */
  halay_logs *logs;
  int rank, ranks;

  int64_t unlogged_samples; /* how many samples are in the network's metric sums */
} run;

/* Call this once `config` and `context` are set. It resumes from a checkpoint if there is one. */
void run_set_up(run *self);
void run_free(run *self);
