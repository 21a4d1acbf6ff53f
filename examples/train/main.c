/* halay-train: data-parallel training from start to end, on Halay's public API alone. */
#include "cli/layout.h"
#include "cli/outcome.h"
#include "cli/stopwatch.h"
#include "examples/train/config.h"
#include "examples/train/curves.h"
#include "examples/train/dataset.h"
#include "examples/train/network.h"
#include "examples/train/random.h"
#include "examples/train/reporter.h"

#include <halay/halay.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TEST_CHUNK = 250 };

typedef struct run {
  config settings;
  dataset data;
  network model;
  halay_context *context;
  halay_optimizer *optimizer;
  halay_callbacks *callbacks;
  halay_logs *logs;
  int rank, ranks;
  uint32_t *order; /* of the training samples; the same on all ranks */
  uint64_t random;
  int64_t samples, steps_per_epoch, steps_taken;
} run;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static void set_up_optimizer(run *self) {
  const config *settings = &self->settings;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = settings->strategy,
                                     .reproducible = settings->reproducible};
  check(halay_optimizer_create(self->context, settings->optimizer, &options, &self->optimizer));
  check(halay_optimizer_set(self->optimizer, "lr", settings->lr));
  if (strcmp(settings->optimizer, "sgd") == 0)
    check(halay_optimizer_set(self->optimizer, "momentum", 0.9));
  else
    check(halay_optimizer_set(self->optimizer, "weight_decay", 0.01));
  check(halay_optimizer_set_patterns(self->optimizer, "no_decay", (const char *[]){"bias"}, 1));

  int capacity = settings->micro_batch > TEST_CHUNK ? (int)settings->micro_batch : TEST_CHUNK;
  /* BLAS may round differently on another number of threads. */
  int threads = settings->reproducible ? 1 : halay_thread_count(self->context);
  const arithmetic *math =
      halay_gpu_index(self->context) >= 0 ? gpu_arithmetic() : cpu_arithmetic(threads);
  self->model =
      network_create(self->optimizer, math, self->data.pixels, self->data.classes, capacity);
  check(halay_optimizer_commit(self->optimizer));
  /* The broadcast callback brings these weights to the other ranks. */
  if (self->rank == 0) network_randomize(&self->model, ~(uint64_t)settings->seed);
}

static double cosine_decay(void *user, double epoch) {
  const config *settings = user;
  double warmup = (double)settings->warmup_epochs;
  return (1 + cos(M_PI * (epoch - warmup) / ((double)settings->epochs - warmup))) / 2;
}

static void set_up_callbacks(run *self) {
  config *settings = &self->settings;
  /* By default a warm-up starts at 1 / ranks. A fixed start keeps the ranks out of the result. */
  halay_lr_warmup_options warmup = {HALAY_LR_WARMUP_DEFAULTS, .start_divisor = 100};
  halay_lr_schedule_options decay = {HALAY_LR_SCHEDULE_DEFAULTS, .multiplier = cosine_decay,
                                     .user = settings, .start_epoch = settings->warmup_epochs,
                                     .every_batch = true};
  check(halay_logs_create(&self->logs));
  check(halay_callbacks_create(self->optimizer, &self->callbacks));
  check(halay_callbacks_add_broadcast(self->callbacks, 0));
  check(halay_callbacks_add_metric_average(self->callbacks));
  check(halay_callbacks_add_lr_warmup(self->callbacks, (double)settings->warmup_epochs, &warmup));
  check(halay_callbacks_add_lr_schedule(self->callbacks, &decay));
  if (self->rank == 0) check(reporter_add(self->callbacks, settings));
}

static void shuffle(run *self) {
  for (int64_t i = 0; i < self->samples; i++) {
    uint64_t other = random_next(&self->random) % (uint64_t)(i + 1);
    self->order[i] = self->order[other];
    self->order[other] = (uint32_t)i;
  }
}

/* Cuts a global batch into even micro-batches, and leaves this rank's gradients with Halay. */
static void compute_gradients(run *self, const uint32_t *batch, int64_t size) {
  int64_t each = self->settings.micro_batches_per_rank;
  int64_t pieces = each * self->ranks;
  int64_t samples = 0;
  for (int64_t i = 0; i < each; i++) {
    int64_t piece = self->rank * each + i;
    int64_t first = size * piece / pieces;
    int count = (int)(size * (piece + 1) / pieces - first);
    if (i > 0) check(halay_accumulate(self->optimizer));
    dataset_fetch(&self->data, &self->data.train, batch + first, count, self->model.on_host.inputs,
                  self->model.on_host.labels);
    network_forward(&self->model, count);
    network_backward(&self->model, count, i == each - 1);
    samples += count;
  }
  check(halay_set_sample_weight(self->optimizer, (double)samples));
}

/* Scaled so that the mean over ranks is the mean over samples, however those were shared out. */
static void log_score(run *self, metric loss, metric accuracy, score total, int64_t samples) {
  double scale = self->ranks / (double)samples;
  check(halay_logs_set(self->logs, metric_names[loss], total.loss * scale));
  check(halay_logs_set(self->logs, metric_names[accuracy], total.correct * scale));
}

static void train_epoch(run *self) {
  int64_t seen = 0;
  double compute_seconds = 0;
  double step_seconds = 0;
  shuffle(self);
  for (int64_t batch = 0;
       batch < self->steps_per_epoch && self->steps_taken < self->settings.stop_after; batch++) {
    int64_t size = smaller(self->settings.batch, self->samples - seen);
    check(halay_on_batch_begin(self->callbacks, batch));
    stopwatch watch = stopwatch_start();
    compute_gradients(self, self->order + seen, size);
    compute_seconds += stopwatch_lap(&watch);
    check(halay_step_async(self->optimizer, NULL));
    step_seconds += stopwatch_lap(&watch);
    check(halay_on_batch_end(self->callbacks, NULL));
    seen += size;
    self->steps_taken++;
  }
  log_score(self, TRAIN_LOSS, TRAIN_ACCURACY, network_take_score(&self->model), seen);
  check(halay_logs_set(self->logs, metric_names[COMPUTE_SECONDS], compute_seconds));
  check(halay_logs_set(self->logs, metric_names[STEP_SECONDS], step_seconds));
}

/* Returns whether the loss is finite. */
static bool evaluate(run *self) {
  int64_t samples = (int64_t)self->data.test.images.count;
  for (int64_t chunk = self->rank; chunk * TEST_CHUNK < samples; chunk += self->ranks) {
    uint32_t indices[TEST_CHUNK];
    int count = (int)smaller(TEST_CHUNK, samples - chunk * TEST_CHUNK);
    for (int i = 0; i < count; i++) indices[i] = (uint32_t)(chunk * TEST_CHUNK + i);
    dataset_fetch(&self->data, &self->data.test, indices, count, self->model.on_host.inputs,
                  self->model.on_host.labels);
    network_forward(&self->model, count);
  }
  score total = network_take_score(&self->model);
  log_score(self, TEST_LOSS, TEST_ACCURACY, total, samples);
  return isfinite(total.loss);
}

static void train(run *self) {
  const config *settings = &self->settings;
  halay_loop loop = {HALAY_LOOP_DEFAULTS, .steps_per_epoch = self->steps_per_epoch};
  check(halay_on_train_begin(self->callbacks, &loop));
  for (int64_t epoch = 0; epoch < settings->epochs && self->steps_taken < settings->stop_after;
       epoch++) {
    check(halay_on_epoch_begin(self->callbacks, epoch));
    train_epoch(self);
    check_all(self->context, evaluate(self) || refuse("the loss is not finite after epoch %" PRId64
                                                      "; try a lower --lr",
                                                      epoch + 1));
    check(halay_on_epoch_end(self->callbacks, self->logs));
  }
  check(halay_on_train_end(self->callbacks, self->logs));
}

static void print_plan(const run *self) {
  const config *settings = &self->settings;
  printf("%d-512-256-%d network, %" PRId64 " samples; %s, %s, batch %" PRId64 ", peak rate %.3g\n",
         self->data.pixels, self->data.classes, self->samples, settings->optimizer,
         settings->strategy, settings->batch, settings->lr);
  print_layout(self->context);
  fflush(stdout);
}

static void print_result(const run *self, double seconds) {
  double accuracy = 0;
  check(halay_logs_get(self->logs, metric_names[TEST_ACCURACY], &accuracy));
  printf("%" PRId64 " steps in %.1f s; the curves are in %s.csv and .svg\n", self->steps_taken,
         seconds, self->settings.curves);
  printf("test_accuracy=%.4f weights_hash=%016" PRIx64 "\n", accuracy, network_hash(&self->model));
}

int main(int argc, char **argv) {
  stopwatch watch = stopwatch_start();
  run self = {0};
  bool is_understood = config_parse(argc, argv, &self.settings);
  const char *device = is_understood ? self.settings.device : "cpu";
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device}, &self.context));
  check_all(self.context, is_understood);
  self.rank = halay_rank(self.context);
  self.ranks = halay_size(self.context);
  check_all(self.context, dataset_load(self.settings.data, &self.data));
  self.samples = (int64_t)self.data.train.images.count;
  check_all(self.context, config_fit(&self.settings, self.ranks, self.samples));
  self.steps_per_epoch = (self.samples - 1) / self.settings.batch + 1;
  self.order = allocate((size_t)self.samples, sizeof *self.order);
  self.random = (uint64_t)self.settings.seed;

  set_up_optimizer(&self);
  set_up_callbacks(&self);
  if (self.rank == 0) print_plan(&self);
  train(&self);
  if (self.rank == 0) print_result(&self, stopwatch_lap(&watch));

  halay_callbacks_destroy(self.callbacks);
  halay_logs_destroy(self.logs);
  network_free(&self.model);
  dataset_free(&self.data);
  free(self.order);
  check(halay_shutdown(self.context));
  return EXIT_SUCCESS;
}
