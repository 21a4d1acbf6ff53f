#include "tests/support/model.h"

#include "core/containers/hash.h"
#include "tests/support/device_memory.h"
#include "tests/support/noise.h"

#include <stdio.h>

/* The lengths include 0, fewer elements than ranks, exactly one block, a partial last block, and
 * enough elements for several threads. */
const int64_t model_lengths[] = {7, 0, 2048, 1, 600001, 33, 2049, 20000, 3};

static const float guard = 12345;
static float values[600001];
static uint16_t halves[2][600001];

static halay_dtype mixed_type(int tensor) { return (halay_dtype)((tensor + 1) % 3); }
static halay_dtype type_of(const model *self, int tensor) {
  return self->config.types == MIXED_TYPES ? mixed_type(tensor) : HALAY_F32;
}

static void round_values(halay_dtype type, int64_t length) {
  halay_array narrow = {halves[0], length, type};
  OK(halay_scale(NULL, narrow, (halay_array){values, length, HALAY_F32}, 1, NULL));
  OK(halay_scale(NULL, (halay_array){values, length, HALAY_F32}, narrow, 1, NULL));
}

static void write_noise(const model *self, void *to, int tensor, uint64_t seed) {
  noise_fill(values, (size_t)model_lengths[tensor], seed);
  halay_dtype rounding = self->config.types == ALL_FLOAT32 ? HALAY_F32 : mixed_type(tensor);
  if (rounding == HALAY_F32 && self->config.types == MIXED_AS_FLOAT32 && self->config.compression &&
      to == halay_param_grad(self->params[tensor]))
    rounding = self->config.compression == HALAY_COMPRESS_F16 ? HALAY_F16 : HALAY_BF16;
  if (rounding != HALAY_F32) round_values(rounding, model_lengths[tensor]);
  bool is_narrow = type_of(self, tensor) != HALAY_F32;
  OK(halay_upload(self->optimizer, to, is_narrow ? (void *)halves[0] : values,
                  (size_t)model_lengths[tensor] * (is_narrow ? 2 : 4)));
}

/* One buffer holds a guard value, the weights, a guard, the gradient and a guard. Neither array is
 * therefore aligned for vector accesses. */
static void adopt(model *self, int tensor, const char *name) {
  int64_t length = model_lengths[tensor];
  float *buffer = self->adopted[tensor] =
      device_floats(halay_optimizer_context(self->optimizer), 2 * (size_t)length + 3);
  for (int64_t at = 0; at < 3; at++)
    OK(halay_upload(self->optimizer, buffer + at * (length + 1), &guard, sizeof guard));
  OK(halay_optimizer_adopt(self->optimizer, name, type_of(self, tensor), &length, 1, buffer + 1,
                           buffer + length + 2, &self->params[tensor]));
}

model model_create(halay_context *ctx, model_config config) {
  model self = {.slots = strstr(config.optimizer, "sgd") ? 1 : 2, .config = config};
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = config.strategy,
                                     .reproducible = config.reproducible,
                                     .bucket_bytes = config.bucket_bytes};
  if (config.types != MIXED_AS_FLOAT32) options.compression = config.compression;
  OK(halay_optimizer_create(ctx, config.optimizer, &options, &self.optimizer));
  OK(halay_optimizer_set(self.optimizer, "lr", 0.01));
  OK(halay_optimizer_set(self.optimizer, "weight_decay", 0.1));
  OK(halay_optimizer_set(self.optimizer, "max_grad_norm", config.max_grad_norm));
  if (self.slots == 1) OK(halay_optimizer_set(self.optimizer, "momentum", 0.9));
  for (int i = 0; i < MODEL_TENSORS; i++) {
    char name[16];
    snprintf(name, sizeof name, "t%d", i);
    if (config.memory == ALL_ADOPTED || (config.memory == SOME_ADOPTED && i % 2 == 1))
      adopt(&self, i, name);
    else
      OK(halay_optimizer_add(self.optimizer, name, type_of(&self, i), &model_lengths[i], 1,
                             &self.params[i]));
  }
  OK(halay_optimizer_commit(self.optimizer));
  for (int i = 0; i < MODEL_TENSORS; i++)
    write_noise(&self, halay_param_data(self.params[i]), i, weight_seed(i));
  return self;
}

void model_destroy(model *self) {
  halay_context *ctx = halay_optimizer_context(self->optimizer);
  for (int i = 0; i < MODEL_TENSORS; i++)
    for (int64_t at = 0; self->adopted[i] && at < 3; at++) {
      OK(halay_download(self->optimizer, values, self->adopted[i] + at * (model_lengths[i] + 1),
                        sizeof guard));
      NEAR(values[0], guard, 0);
    }
  OK(halay_optimizer_destroy(self->optimizer));
  for (int i = 0; i < MODEL_TENSORS; i++) device_free(ctx, self->adopted[i]);
}

uint64_t weight_seed(int tensor) { return (uint64_t)tensor; }

uint64_t grad_seed(int step, int worker, int tensor) {
  return (uint64_t)(step + 1) << 32 | (uint64_t)worker << 16 | (uint64_t)tensor;
}

void model_write_grads(const model *self, int step, int worker) {
  for (int i = 0; i < MODEL_TENSORS; i++)
    write_noise(self, halay_param_grad(self->params[i]), i, grad_seed(step, worker, i));
}

void model_train(const model *self, int first, int end) {
  for (int step = first; step < end; step++) {
    model_write_grads(self, step, halay_rank(halay_optimizer_context(self->optimizer)));
    OK(halay_step(self->optimizer, NULL));
  }
}

static void read_weights(const model *self, int tensor) {
  halay_param *param = self->params[tensor];
  int64_t length = model_lengths[tensor];
  if (type_of(self, tensor) == HALAY_F32) {
    OK(halay_download(self->optimizer, values, halay_param_data(param), (size_t)length * 4));
    return;
  }
  OK(halay_param_read_state(param, "master", values, length));
  OK(halay_download(self->optimizer, halves[1], halay_param_data(param), (size_t)length * 2));
  OK(halay_scale(NULL, (halay_array){halves[0], length, type_of(self, tensor)},
                 (halay_array){values, length, HALAY_F32}, 1, NULL));
  assert_true(memcmp(halves[0], halves[1], (size_t)length * 2) == 0);
}

uint64_t model_digest(const model *self) {
  uint64_t digest = 0;
  for (int i = 0; i < MODEL_TENSORS; i++) {
    size_t bytes = (size_t)model_lengths[i] * sizeof(float);
    read_weights(self, i);
    digest += (uint64_t)halay_param_update_count(self->params[i]);
    digest = hash_bytes(values, bytes, digest);
    for (int slot = 0; slot < self->slots; slot++) {
      OK(halay_param_read_state(self->params[i], slot ? "v" : "m", values, model_lengths[i]));
      digest = hash_bytes(values, bytes, digest);
    }
  }
  return digest;
}
