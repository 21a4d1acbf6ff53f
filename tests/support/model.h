/* A model with awkward lengths, seeded weights and seeded gradients. */
#ifndef HALAY_TESTS_MODEL_H
#define HALAY_TESTS_MODEL_H

#include "tests/support/job.h"

enum { MODEL_TENSORS = 9 };
extern const int64_t model_lengths[MODEL_TENSORS];

typedef enum memory_kind { ALL_OWNED, ALL_ADOPTED, SOME_ADOPTED } memory_kind;

/* A twin is float32, with the weights and gradients that the mixed model's rounding leaves. */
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

/* Committed, with lr 0.01, weight decay 0.1 and, for SGD, momentum 0.9. */
model model_create(halay_context *ctx, model_config config);
/* Also checks that nothing beside the adopted memory was written. */
void model_destroy(model *self);

uint64_t weight_seed(int tensor);
uint64_t grad_seed(int step, int worker, int tensor);
void model_write_grads(const model *self, int step, int worker);
/* Steps `first` to `end`, with each rank as one worker. */
void model_train(const model *self, int first, int end);

/* Collective. Of the weights, the state and the update counts. Master weights stand for theirs,
 * after a check that those are their rounding. */
uint64_t model_digest(const model *self);

#endif
