#include "examples/train/run.h"

#include "cli/errors.h"
#include "cli/print.h"
#include "examples/train/cpu_ops.h"
#include "examples/train/gpu_ops.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { TEST_BATCH_PER_RANK = 250 };

/* The gradients are sums over a micro-batch, not means. With the usual scale of 32768 they would
 * overflow, and the first steps would be skipped. */
static const double first_loss_scale = 256;

static halay_dtype dtype_of(const train_config *config) {
  if (strcmp(config->precision, "fp32") == 0) return HALAY_F32;
  return strcmp(config->precision, "fp16") == 0 ? HALAY_F16 : HALAY_BF16;
}

/* Muon takes the hidden layers' weights, and AdamW the rest. With `adjust_lr` 1, Muon's updates are
 * as large as AdamW's, so one rate suits both. */
static void divide_between_muon_and_adamw(const run *self) {
  halay_group *adamw = NULL;
  check(halay_optimizer_set(self->optimizer, "adjust_lr", 1));
  check(halay_optimizer_add_preset_group(self->optimizer, "adamw", &adamw));
  check(halay_group_set(adamw, "lr", self->config.lr));
  for (int i = 0; i < LAYERS; i++)
    check(halay_param_set_group(self->model.layers[i].bias.param, adamw));
  check(halay_param_set_group(self->model.layers[LAYERS - 1].weight.param, adamw));
}

static void set_up_optimizer(run *self) {
  const train_config *config = &self->config;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = config->strategy,
                                     .reproducible = config->reproducible};
  check(halay_optimizer_create(self->context, config->optimizer, &options, &self->optimizer));
  check(halay_optimizer_set(self->optimizer, "lr", config->lr));
  if (strcmp(config->optimizer, "sgd") == 0)
    check(halay_optimizer_set(self->optimizer, "momentum", 0.9));
  else
    check(halay_optimizer_set(self->optimizer, "weight_decay", 0.01));
  check(halay_optimizer_set_patterns(self->optimizer, "no_decay", (const char *[]){"bias"}, 1));

  if (dtype_of(config) == HALAY_F16)
    check(halay_optimizer_set_loss_scale(
        self->optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC,
                                             .scale = first_loss_scale}));

  int capacity =
      config->micro_batch > TEST_BATCH_PER_RANK ? (int)config->micro_batch : TEST_BATCH_PER_RANK;
  /* BLAS may round differently on another number of threads. */
  int threads = config->reproducible ? 1 : halay_thread_count(self->context);
  const device_ops *ops = halay_gpu_index(self->context) >= 0 ? gpu_ops() : cpu_ops(threads);
  self->model = network_create(self->optimizer, ops, dtype_of(config), self->data.pixels,
                               self->data.classes, capacity);
  if (strcmp(config->optimizer, "muon") == 0) divide_between_muon_and_adamw(self);
  check(halay_optimizer_commit(self->optimizer));
  /* The broadcast callback brings these weights to the other ranks. */
  if (self->rank == 0) network_randomize(&self->model, ~(uint64_t)config->seed);
}

static double cosine_decay(void *user, double epoch) {
  const train_config *config = user;
  double warmup = (double)config->warmup_epochs;
  return (1 + cos(M_PI * (epoch - warmup) / ((double)config->epochs - warmup))) / 2;
}

static bool add_log_files(const run *self) {
  char path[PATH_MAX + 16];
  snprintf(path, sizeof path, "%s/metrics.csv", self->config.log_dir);
  return halay_callbacks_add_tensorboard(self->callbacks, self->config.log_dir, 0) == HALAY_OK &&
         halay_callbacks_add_csv_log(self->callbacks, path, 0) == HALAY_OK;
}

static void set_up_callbacks(run *self) {
  train_config *config = &self->config;
  /* By default the warm-up starts at lr / ranks. A fixed start makes the weights independent of the
   * number of ranks. */
  halay_lr_warmup_options warmup = {HALAY_LR_WARMUP_DEFAULTS, .start_divisor = 100,
                                    .initial_lr = config->lr};
  halay_lr_schedule_options decay = {
      HALAY_LR_SCHEDULE_DEFAULTS,           .multiplier = cosine_decay, .user = config,
      .start_epoch = config->warmup_epochs, .every_batch = true,        .initial_lr = config->lr};
  check(halay_logs_create(&self->logs));
  check(halay_callbacks_create(self->optimizer, &self->callbacks));
  check(halay_callbacks_add_broadcast(self->callbacks, 0));
  check(halay_callbacks_add_metric_average(self->callbacks));
  check(halay_callbacks_add_lr_warmup(self->callbacks, (double)config->warmup_epochs, &warmup));
  check(halay_callbacks_add_lr_schedule(self->callbacks, &decay));
  check(halay_callbacks_add_progress(
      self->callbacks, &(halay_progress_options){HALAY_PROGRESS_DEFAULTS, .no_epoch_lines = true,
                                                 .epochs = config->epochs}));
  if (self->rank == 0) self->reporter = reporter_add(self->callbacks, config, self->checkpoints);
  if (config->log_dir) check_all(self->context, add_log_files(self));
  if (self->checkpoints) check(halay_callbacks_add_checkpoint(self->callbacks, self->checkpoints));
}

static void set_up_samplers(run *self) {
  halay_sampler_options shuffled = {HALAY_SAMPLER_DEFAULTS, .seed = (uint64_t)self->config.seed};
  if (self->config.reproducible) shuffled.micro_batch_size = self->config.micro_batch;
  halay_sampler_options in_order = {HALAY_SAMPLER_DEFAULTS, .in_order = true};
  check(halay_sampler_create(self->context, (int64_t)self->data.train.images.count,
                             self->config.batch, &shuffled, &self->train_sampler));
  check(halay_sampler_create(self->context, (int64_t)self->data.test.images.count,
                             (int64_t)TEST_BATCH_PER_RANK * self->ranks, &in_order,
                             &self->test_sampler));
}

/* A resumed run may change these flags, for instance to train for longer, so a change is only a
 * warning. */
static void warn_of_changed_flags(const run *self) {
  const train_config *config = &self->config;
  char flags[160];
  const void *saved = NULL;
  size_t bytes = 0;
  int length = snprintf(flags, sizeof flags,
                        "--batch %" PRId64 " --lr %g --epochs %" PRId64 " --warmup-epochs %" PRId64,
                        config->batch, config->lr, config->epochs, config->warmup_epochs);
  check(halay_checkpoints_get_blob(self->checkpoints, "flags", &saved, &bytes));
  if (saved && bytes == (size_t)length && memcmp(saved, flags, bytes) == 0) return;
  if (saved && self->rank == 0)
    print_line(stderr, "halay-train: warning: the checkpoint had %.*s, but this run has %s",
               (int)bytes, (const char *)saved, flags);
  check(halay_checkpoints_set_blob(self->checkpoints, "flags", flags, (size_t)length));
}

/* Makes a resume fail if the data or --micro-batch has changed. Halay itself compares the options
 * of the optimizer and the sampler. */
static void require_same_run(const run *self) {
  char data[32];
  char micro_batch[32] = "the default";
  snprintf(data, sizeof data, "CRC-32 %08" PRIx64, self->data.checksum);
  if (self->config.requested_micro_batch)
    snprintf(micro_batch, sizeof micro_batch, "%" PRId64, self->config.requested_micro_batch);
  check(halay_checkpoints_require_same(self->checkpoints, "data", data));
  check(halay_checkpoints_require_same(self->checkpoints, "micro-batch", micro_batch));
  char names[256];
  snprintf(names, sizeof names, "%s", self->config.allow_change ? self->config.allow_change : "");
  for (char *rest = names; rest;)
    check(halay_checkpoints_allow_change(self->checkpoints, strsep(&rest, ",")));
}

static void resume(run *self) {
  halay_checkpoints_options options = {HALAY_CHECKPOINTS_DEFAULTS, .stops_on_signal = true,
                                       .every_steps = self->config.checkpoint_every,
                                       .snapshot_every_steps = self->config.snapshot_every};
  bool was_found = false;
  check_all(self->context, halay_checkpoints_open(self->optimizer, self->config.checkpoint,
                                                  &options, &self->checkpoints) == HALAY_OK);
  check(halay_checkpoints_track_sampler(self->checkpoints, "train", self->train_sampler));
  check_all(self->context, halay_checkpoints_load(self->checkpoints, NULL, &was_found) == HALAY_OK);
  require_same_run(self);
  warn_of_changed_flags(self);
}

/* Each host may read its own copy of the data, and the copies may differ. */
static bool data_matches_rank_0(const run *self) {
  uint64_t checksum = self->data.checksum;
  check(halay_broadcast(self->context, "data checksum", &checksum, 1, HALAY_I64, 0));
  return checksum == self->data.checksum ||
         fail("the data in %s differs from rank 0's", self->config.data);
}

void run_set_up(run *self) {
  self->rank = halay_rank(self->context);
  self->ranks = halay_size(self->context);
  check_all(self->context, dataset_load(self->config.data, &self->data));
  check_all(self->context, data_matches_rank_0(self));
  check_all(self->context, config_choose_micro_batch(&self->config, self->ranks,
                                                     (int64_t)self->data.train.images.count));
  set_up_optimizer(self);
  set_up_samplers(self);
  if (self->config.checkpoint || self->config.snapshot_every) resume(self);
  set_up_callbacks(self);
}

void run_free(run *self) {
  halay_callbacks_destroy(self->callbacks);
  halay_logs_destroy(self->logs);
  halay_sampler_destroy(self->train_sampler);
  halay_sampler_destroy(self->test_sampler);
  network_free(&self->model);
  dataset_free(&self->data);
}
