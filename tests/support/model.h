/* A model with edge-case tensor lengths, seeded weights and seeded gradients. */
#pragma once

#include "tests/support/job.h"

enum { MODEL_TENSORS = 9 };
extern const int64_t model_lengths[MODEL_TENSORS];

typedef enum memory_kind { ALL_OWNED, ALL_ADOPTED, SOME_ADOPTED } memory_kind;

/* MIXED_AS_FLOAT32 is the reference for MIXED_TYPES: its tensors are float32, but their first
 * weights and their gradients are rounded as those of the mixed model are. */
typedef enum type_mix { ALL_FLOAT32, MIXED_TYPES, MIXED_AS_FLOAT32 } type_mix;

typedef struct model_config {
  const char *optimizer;
  double max_grad_norm;
  const char *strategy;
  size_t bucket_bytes;
  memory_kind memory;
  bool reproducible;
  type_mix types;
  halay_compression compression;
} model_config;

typedef struct model {
  halay_optimizer *optimizer;
  halay_param *params[MODEL_TENSORS];
  float *adopted[MODEL_TENSORS];
  int slots;
  model_config config;
} model;

/* The optimizer is committed, with lr 0.01, weight decay 0.1 and, for SGD, momentum 0.9. */
model model_create(halay_context *ctx, model_config config);
/* Also checks that the guard values around the adopted memory are unchanged. */
void model_destroy(model *self);

uint64_t weight_seed(int tensor);
uint64_t grad_seed(int step, int worker, int tensor);
void model_write_grads(const model *self, int step, int worker);
/* Takes the steps from `first` up to but not including `end`, with each rank as one worker. */
void model_train(const model *self, int first, int end);

/* Collective. Hashes the weights, the state and the update counts. For a 16-bit tensor it hashes
 * the master weights, after checking that they round to the 16-bit weights. */
uint64_t model_digest(const model *self);
