/* halay-train: data-parallel training from start to end, on Halay's public API alone. This file has
 * the loop, and run.c the set-up. */
#include "cli/errors.h"
#include "cli/print.h"
#include "cli/stopwatch.h"
#include "cli/topology.h"
#include "examples/train/curves.h"
#include "examples/train/run.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void forward(run *self, const split *from, const int64_t *samples, int64_t count) {
  dataset_fetch(&self->data, from, samples, (int)count, self->model.on_host.inputs,
                self->model.on_host.labels);
  network_forward(&self->model, (int)count);
  self->unlogged_samples += count;
}

/* Splits this rank's part of the batch into micro-batches, and accumulates their gradients in
 * Halay. A rank with no samples still makes one pass, which writes zero gradients. */
static void compute_gradients(run *self, const halay_batch *batch) {
  int64_t size = self->config.micro_batch;
  if (self->config.reproducible)
    check(halay_set_micro_batches(self->optimizer, (batch->global_count + size - 1) / size));
  for (int64_t first = 0; first == 0 || first < batch->count; first += size) {
    bool is_last = first + size >= batch->count;
    int64_t count = is_last ? batch->count - first : size;
    forward(self, &self->data.train, batch->samples + first, count);
    network_backward(&self->model, (int)count, is_last);
    if (!is_last) check(halay_accumulate(self->optimizer));
  }
  check(halay_set_sample_weight(self->optimizer, (double)batch->count));
}

/* Each metric is weighted by this rank's sample count, so that the mean over ranks equals the mean
 * over samples. */
static void log_metrics(run *self, metric loss, metric accuracy) {
  metric_sums total = network_take_metrics(&self->model);
  double samples = (double)self->unlogged_samples;
  check(halay_logs_add(self->logs, metric_names[loss], total.loss / samples, samples));
  check(halay_logs_add(self->logs, metric_names[accuracy], total.correct / samples, samples));
  self->unlogged_samples = 0;
}

typedef struct epoch_times {
  double compute_seconds, step_seconds;
} epoch_times;

static void log_train_metrics(run *self, const epoch_times *times) {
  log_metrics(self, TRAIN_LOSS, TRAIN_ACCURACY);
  check(halay_logs_set(self->logs, metric_names[COMPUTE_SECONDS], times->compute_seconds));
  check(halay_logs_set(self->logs, metric_names[STEP_SECONDS], times->step_seconds));
}

static bool is_stopping(const run *self) {
  return halay_should_stop(self->optimizer) ||
         halay_optimizer_steps_taken(self->optimizer) >= self->config.stop_after;
}

static void train_epoch(run *self) {
  const train_config *config = &self->config;
  epoch_times times = {0};
  halay_logs_clear(self->logs);

  for (halay_batch batch = {HALAY_BATCH_DEFAULTS}; !is_stopping(self);) {
    check(halay_sampler_next(self->train_sampler, &batch));
    if (batch.global_count == 0) break;
    check(halay_on_batch_begin(self->callbacks, batch.index));
    int64_t step = halay_optimizer_steps_taken(self->optimizer) + 1;
    if (step == config->stop_after) check(halay_request_stop(self->optimizer));
    stopwatch watch = stopwatch_start();
    compute_gradients(self, &batch);
    times.compute_seconds += stopwatch_lap(&watch);
    check(halay_step_async(self->optimizer, NULL));
    times.step_seconds += stopwatch_lap(&watch);
    bool is_due = self->checkpoints && halay_checkpoints_is_due(self->checkpoints);
    /* A checkpoint saves the logs, so they must be up to date before one is written. */
    if (is_due || is_stopping(self)) log_train_metrics(self, &times);
    check(halay_on_batch_end(self->callbacks, self->logs));
  }
  /* A resumed epoch may have had no batch left. It then keeps the logs from the checkpoint. */
  if (times.step_seconds > 0) log_train_metrics(self, &times);
}

/* Returns whether the loss is finite. */
static bool evaluate(run *self) {
  halay_batch batch = {HALAY_BATCH_DEFAULTS};
  for (check(halay_sampler_next(self->test_sampler, &batch)); batch.global_count > 0;
       check(halay_sampler_next(self->test_sampler, &batch)))
    forward(self, &self->data.test, batch.samples, batch.count);
  log_metrics(self, TEST_LOSS, TEST_ACCURACY);
  double loss = 0;
  check(halay_logs_average(self->context, self->logs));
  check(halay_logs_get(self->logs, metric_names[TEST_LOSS], &loss));
  return isfinite(loss);
}

static void train(run *self) {
  halay_loop loop = {HALAY_LOOP_DEFAULTS,
                     .steps_per_epoch = halay_sampler_steps_per_epoch(self->train_sampler)};
  check(halay_on_train_begin(self->callbacks, &loop));
  for (int64_t epoch = halay_sampler_epoch(self->train_sampler);
       epoch < self->config.epochs && !is_stopping(self); epoch++) {
    check(halay_on_epoch_begin(self->callbacks, epoch));
    train_epoch(self);
    check_all(self->context, evaluate(self) || fail("the loss is not finite after epoch %" PRId64
                                                    "; try a lower --lr",
                                                    epoch + 1));
    check(halay_on_epoch_end(self->callbacks, self->logs));
  }
  check(halay_on_train_end(self->callbacks, self->logs));
  /* A run that resumes at its end trains no epoch, but must still report its test accuracy. */
  if (halay_logs_count(self->logs) == 0) evaluate(self);
  check_all(self->context, !self->reporter || reporter_finish(self->reporter));
}

static void print_config(const run *self) {
  const train_config *config = &self->config;
  printf("%d-512-256-%d network, %zu samples; %s, %s, %s, batch %" PRId64 ", peak rate %.3g\n",
         self->data.pixels, self->data.classes, self->data.train.images.count, config->optimizer,
         halay_optimizer_strategy(self->optimizer), config->precision, config->batch, config->lr);
  print_topology(self->context);
  fflush(stdout);
}

static void print_result(const run *self, int64_t steps_before, double seconds) {
  double accuracy = 0;
  int64_t steps = halay_optimizer_steps_taken(self->optimizer);
  check(halay_logs_get(self->logs, metric_names[TEST_ACCURACY], &accuracy));
  print_line(stdout, "%" PRId64 " steps in %.1f s; the curves are in %s.csv and .svg",
             steps - steps_before, seconds, self->config.curves);
  if (self->config.checkpoint && is_stopping(self))
    print_line(stdout, "stopped after step %" PRId64 ", which is saved in %s", steps,
               self->config.checkpoint);
  printf("test_accuracy=%.4f weights_hash=%016" PRIx64 "\n", accuracy, network_hash(&self->model));
}

int main(int argc, char **argv) {
  stopwatch watch = stopwatch_start();
  run self = {0};
  bool are_flags_valid = config_parse(argc, argv, &self.config);
  const char *device = are_flags_valid ? self.config.device : "cpu";
  check(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device}, &self.context));
  check_all(self.context, are_flags_valid);
  run_set_up(&self);
  int64_t steps_before = halay_optimizer_steps_taken(self.optimizer);
  if (self.rank == 0) print_config(&self);
  train(&self);
  if (self.rank == 0) print_result(&self, steps_before, stopwatch_lap(&watch));
  run_free(&self);
  check(halay_shutdown(self.context));
  return EXIT_SUCCESS;
}
