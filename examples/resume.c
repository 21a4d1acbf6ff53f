/* A run that can be killed and started again, on any number of ranks: it fits a line through 1,000
 * points with float16 weights. The argument is the folder for its checkpoints. */
#include <halay/halay.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 1000, BATCH = 50, EPOCHS = 30 };

static void check(halay_status status) {
  if (status == HALAY_OK) return;
  fprintf(stderr, "%s\n", halay_last_error());
  exit(EXIT_FAILURE);
}

/* Writes the scaled gradient of the batch's summed loss, and logs the mean loss. */
static void backward(halay_optimizer *optimizer, const halay_batch *batch, halay_logs *logs) {
  halay_param *line = halay_optimizer_find(optimizer, "line");
  halay_loss_scale scale = {HALAY_LOSS_SCALE_DEFAULTS};
  float weights[2];
  float grad[2] = {0, 0};
  check(halay_scale(NULL, (halay_array){weights, 2, HALAY_F32},
                    (halay_array){halay_param_data(line), 2, HALAY_F16}, 1, NULL));
  for (int64_t i = 0; i < batch->count; i++) {
    float x = (float)batch->samples[i] / SAMPLES;
    float error = weights[0] * x + weights[1] - (3 * x - 1);
    grad[0] += error * x;
    grad[1] += error;
    check(halay_logs_add(logs, "loss", error * error / 2, 1));
  }
  check(halay_optimizer_get_loss_scale(optimizer, &scale));
  check(halay_scale(NULL, (halay_array){halay_param_grad(line), 2, HALAY_F16},
                    (halay_array){grad, 2, HALAY_F32}, scale.scale, NULL));
  check(halay_set_sample_weight(optimizer, (double)batch->count));
}

static halay_optimizer *make_optimizer(halay_context *context) {
  halay_optimizer *optimizer = NULL;
  halay_schedule *schedule = NULL;
  check(halay_optimizer_create(context, "adamw", NULL, &optimizer));
  check(halay_optimizer_set(optimizer, "weight_decay", 0));
  check(halay_optimizer_add(optimizer, "line", HALAY_F16, (int64_t[]){2}, 1, NULL));
  check(halay_optimizer_commit(optimizer));
  check(halay_optimizer_set_loss_scale(
      optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC}));
  check(halay_schedule_cosine(0.1, EPOCHS * SAMPLES / BATCH, &schedule));
  check(halay_optimizer_set_schedule(optimizer, schedule));
  halay_schedule_destroy(schedule);
  return optimizer;
}

static void train(halay_optimizer *optimizer, halay_sampler *sampler, halay_callbacks *callbacks) {
  halay_logs *logs = NULL;
  check(halay_logs_create(&logs));
  check(halay_on_train_begin(callbacks, NULL));
  for (int64_t epoch = halay_sampler_epoch(sampler);
       epoch < EPOCHS && !halay_should_stop(optimizer); epoch++) {
    halay_logs_clear(logs);
    /* All ranks must log the same names, even a rank that gets no sample. */
    check(halay_logs_add(logs, "loss", 0, 0));
    check(halay_on_epoch_begin(callbacks, epoch));
    for (halay_batch batch = {HALAY_BATCH_DEFAULTS}; !halay_should_stop(optimizer);) {
      check(halay_sampler_next(sampler, &batch));
      if (batch.global_count == 0) break;
      check(halay_on_batch_begin(callbacks, batch.index));
      backward(optimizer, &batch, logs);
      check(halay_step(optimizer, NULL));
      check(halay_on_batch_end(callbacks, logs));
    }
    check(halay_on_epoch_end(callbacks, logs));
  }
  check(halay_on_train_end(callbacks, logs));
  halay_logs_destroy(logs);
}

int main(int argc, char **argv) {
  halay_context *context = NULL;
  halay_sampler *sampler = NULL;
  halay_checkpoints *checkpoints = NULL;
  halay_callbacks *callbacks = NULL;
  bool was_found = false;
  if (argc != 2 || argv[1][0] == '-')
    check(halay_fail(HALAY_ERROR_ARGUMENT, "Usage: resume FOLDER"));
  check(halay_init(NULL, &context));
  halay_optimizer *optimizer = make_optimizer(context);
  check(halay_sampler_create(context, SAMPLES, BATCH, NULL, &sampler));
  check(halay_checkpoints_open(
      optimizer, argv[1],
      &(halay_checkpoints_options){HALAY_CHECKPOINTS_DEFAULTS, .stops_on_signal = true},
      &checkpoints));
  check(halay_checkpoints_track_sampler(checkpoints, "train", sampler));
  check(halay_callbacks_create(optimizer, &callbacks));
  check(halay_callbacks_add_metric_average(callbacks));
  check(halay_callbacks_add_progress(callbacks, NULL));
  check(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  check(halay_checkpoints_load(checkpoints, NULL, &was_found));

  train(optimizer, sampler, callbacks);
  float line[2];
  check(halay_param_read_state(halay_optimizer_find(optimizer, "line"), "master", line, 2));
  if (halay_rank(context) == 0) printf("y = %.2f x %+.2f\n", line[0], line[1]);
  halay_callbacks_destroy(callbacks);
  halay_sampler_destroy(sampler);
  check(halay_shutdown(context));
  return EXIT_SUCCESS;
}
