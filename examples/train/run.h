/* All that a training run consists of, and how it is put together. */
#ifndef HALAY_TRAIN_RUN_H
#define HALAY_TRAIN_RUN_H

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
  halay_checkpoints *checkpoints; /* may be NULL */
  halay_callbacks *callbacks;
  reporter *reporter; /* on rank 0 */
  halay_logs *logs;
  int rank, ranks;

  int64_t unlogged_samples; /* that this rank has scored */
} run;

/* `self` has its config and its context. If there is a checkpoint, it resumes from that. */
void run_set_up(run *self);
void run_free(run *self);

#endif
