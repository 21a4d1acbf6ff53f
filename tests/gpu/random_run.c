#include "tests/gpu/random_run.h"

#include "core/containers/hash.h"
#include "tests/support/device_memory.h"
#include "tests/support/noise.h"

#include <stdio.h>

enum { FIRST_TENSORS = 9, MAX_TENSORS = 12, MAX_LENGTH = 14000, STEPS = 6, READS_A_STEP = 2 };

typedef struct random_run {
  halay_context *ctx;
  halay_optimizer *optimizer;
  uint64_t shared_seed, own_seed; /* the same on all ranks, and different on each */
  bool has_inexact_sums;
  int slots, adopts_one_in, count;
  halay_param *params[MAX_TENSORS];
  float *adopted[MAX_TENSORS];
  bool is_frozen[MAX_TENSORS];
  float *snapshots[MAX_TENSORS]; /* copies of the weights from each read, end to end */
  size_t reads;
  uint64_t digest;
} random_run;

static float values[STEPS * READS_A_STEP * MAX_LENGTH];

static size_t length_of(const halay_param *param) { return (size_t)halay_param_length(param); }

static void write_noise(const random_run *self, void *to, size_t length, uint64_t *seed) {
  noise_fill(values, length, random_next(seed));
  for (size_t i = 0; i < length && !self->has_inexact_sums; i++)
    values[i] = roundf(values[i] * 512) / 512 + 0;
  OK(halay_upload(self->optimizer, to, values, length * sizeof *values));
}

static void add_tensors(random_run *self, int count) {
  static const size_t limits[] = {3, 100, 3000, MAX_LENGTH};
  int first = self->count;
  for (self->count += count; count > 0; count--) {
    int i = self->count - count;
    char name[16];
    snprintf(name, sizeof name, i % 3 ? "w%d" : "bias%d", i);
    size_t limit = limits[noise_below(&self->shared_seed, COUNT(limits))];
    size_t length = noise_below(&self->shared_seed, limit);
    int64_t shape = (int64_t)length;
    self->snapshots[i] = device_floats(self->ctx, length * STEPS * READS_A_STEP);
    if (!one_in(&self->shared_seed, (size_t)self->adopts_one_in)) {
      OK(halay_optimizer_add(self->optimizer, name, HALAY_F32, &shape, 1, &self->params[i]));
      continue;
    }
    self->adopted[i] = device_floats(self->ctx, 2 * length + 1);
    OK(halay_optimizer_adopt(self->optimizer, name, HALAY_F32, &shape, 1, self->adopted[i] + i % 2,
                             self->adopted[i] + 1 + length, &self->params[i]));
  }
  OK(halay_optimizer_commit(self->optimizer));
  for (int i = first; i < self->count; i++)
    write_noise(self, halay_param_data(self->params[i]), length_of(self->params[i]),
                &self->own_seed);
  OK(halay_optimizer_broadcast(
      self->optimizer, (int)noise_below(&self->shared_seed, (size_t)halay_size(self->ctx))));
}

static void begin(random_run *self, bool reproducible) {
  static const char *const names[] = {"adamw", "adam",      "lamb",
                                      "sgd",   "timm/lamb", "graphcore-bert/LAMB"};
  static const int adoption_odds[] = {1, 2, 1000000, 1000000};
  const char *name = names[noise_below(&self->shared_seed, COUNT(names))];
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .reproducible = reproducible};
  options.strategy = one_in(&self->shared_seed, 3) ? "replicated" : "auto";
  options.bucket_bytes = one_in(&self->shared_seed, 4) ? 0 : 20000;
  self->adopts_one_in = adoption_odds[noise_below(&self->shared_seed, COUNT(adoption_odds))];
  self->slots = strcmp(name, "sgd") == 0 ? 1 : 2;
  OK(halay_optimizer_create(self->ctx, name, &options, &self->optimizer));
  OK(halay_optimizer_set(self->optimizer, "weight_decay", 0.1));
  if (self->slots == 1) OK(halay_optimizer_set(self->optimizer, "momentum", 0.9));
  if (one_in(&self->shared_seed, 3)) OK(halay_optimizer_set(self->optimizer, "max_grad_norm", 2));
  add_tensors(self, FIRST_TENSORS);
}

static void read_weights(random_run *self) {
  for (int i = 0; i < self->count; i++) {
    size_t length = length_of(self->params[i]);
    OK(halay_param_wait(self->params[i]));
    device_copy(self->optimizer, self->snapshots[i] + self->reads * length,
                halay_param_data(self->params[i]), length);
  }
  self->reads++;
}

/* Each rank chooses for itself which gradients it lacks, and which it marks ready. */
static void run_backward(random_run *self, bool is_last) {
  bool marks = is_last && !one_in(&self->own_seed, 5);
  bool has_grad[MAX_TENSORS] = {0};
  for (int i = 0; i < self->count; i++) {
    has_grad[i] = !self->is_frozen[i] && !one_in(&self->own_seed, 8);
    OK(halay_param_set_has_grad(self->params[i], has_grad[i]));
  }
  for (int i = self->count - 1; i >= 0; i--) {
    if (has_grad[i])
      write_noise(self, halay_param_grad(self->params[i]), length_of(self->params[i]),
                  &self->own_seed);
    if (marks && !one_in(&self->own_seed, 16)) OK(halay_param_ready(self->params[i]));
  }
}

static void take_step(random_run *self) {
  for (int i = 0; i < self->count; i++)
    self->is_frozen[i] ^= one_in(&self->shared_seed, self->is_frozen[i] ? 2 : 6);
  OK(halay_optimizer_set(self->optimizer, "lr",
                         0.01 * (double)(1 + noise_below(&self->shared_seed, 3))));
  read_weights(self);
  if (one_in(&self->own_seed, 4)) OK(halay_zero_grad(self->optimizer));
  for (size_t left = one_in(&self->shared_seed, 2) ? noise_below(&self->own_seed, 4) : 0; left > 0;
       left--) {
    run_backward(self, false);
    OK(halay_accumulate(self->optimizer));
  }
  run_backward(self, true);
  read_weights(self);
  /* The barrier ensures that the ready buckets start before the step. */
  if (one_in(&self->shared_seed, 2)) OK(halay_barrier(self->ctx, "barrier"));
  if (one_in(&self->shared_seed, 4))
    OK(halay_set_sample_weight(self->optimizer, (double)noise_below(&self->shared_seed, 3)));
  OK((one_in(&self->own_seed, 2) ? halay_step : halay_step_async)(self->optimizer, NULL));
  if (!one_in(&self->own_seed, 4)) return;
  halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
  OK(halay_last_step_report(self->optimizer, &report));
  const double fields[] = {report.applied, (double)report.step, report.lr, report.grad_norm};
  self->digest = hash_bytes(fields, sizeof fields, self->digest);
}

static void modify_between_steps(random_run *self) {
  halay_param *param = self->params[noise_below(&self->shared_seed, FIRST_TENSORS)];
  if (one_in(&self->shared_seed, 8) && self->count < MAX_TENSORS)
    add_tensors(self, MAX_TENSORS - FIRST_TENSORS);
  if (one_in(&self->shared_seed, 8)) OK(halay_optimizer_broadcast(self->optimizer, 0));
  if (one_in(&self->shared_seed, 8)) {
    noise_fill(values, length_of(param), random_next(&self->shared_seed));
    /* Where v is zero, a larger m would overflow apply_fp16. */
    for (size_t i = 0; i < length_of(param); i++) values[i] /= 1000;
    OK(halay_param_write_state(param, "m", values, halay_param_length(param)));
  }
  if (one_in(&self->shared_seed, 8)) {
    write_noise(self, halay_param_data(param), length_of(param), &self->shared_seed);
    OK(halay_param_mark_written(param));
  }
}

static void add_to_digest(random_run *self, const void *memory, size_t length) {
  OK(halay_download(self->optimizer, values, memory, length * sizeof *values));
  for (size_t i = 0; i < length; i++) assert_true(isfinite(values[i]));
  self->digest = hash_bytes(values, length * sizeof *values, self->digest);
}

uint64_t random_run_digest(halay_context *ctx, uint64_t seed, bool has_inexact_sums,
                           bool reproducible) {
  random_run self = {.ctx = ctx,
                     .shared_seed = seed,
                     .own_seed = seed << 32 | (uint64_t)(rank + 1) << 16,
                     .has_inexact_sums = has_inexact_sums};
  begin(&self, reproducible);
  for (int step = 0; step < STEPS; step++) {
    take_step(&self);
    modify_between_steps(&self);
  }
  for (int i = 0; i < self.count; i++) {
    size_t length = length_of(self.params[i]);
    add_to_digest(&self, self.snapshots[i], length * self.reads);
    add_to_digest(&self, halay_param_data(self.params[i]), length);
    for (int slot = 0; slot < self.slots; slot++) {
      OK(halay_param_read_state(self.params[i], slot ? "v" : "m", values, (int64_t)length));
      self.digest = hash_bytes(values, length * sizeof *values, self.digest);
    }
  }
  OK(halay_optimizer_destroy(self.optimizer));
  for (int i = 0; i < self.count; i++) {
    device_free(ctx, self.adopted[i]);
    device_free(ctx, self.snapshots[i]);
  }
  return self.digest;
}
