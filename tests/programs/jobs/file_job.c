/* A small mixed model for the tests of files. The arguments are commands, which run in order:
 *   train FOLDER STEPS   resumes if it can, and trains up to that step, saving after each step
 *   load CHECKPOINT      loads the checkpoint, or prints the error
 *   weights PATH         loads weights, or prints the error; "some-weights" allows missing tensors
 *   schedule FILE        prints the schedule's first rates, or the error
 *   logs FOLDER NAME     logs that metric for two epochs of three steps
 *   print                prints the step, the weights and a hash of all state */
#include "core/containers/hash.h"
#include "tests/support/job.h"
#include "tests/support/noise.h"

#include <inttypes.h>
#include <stdio.h>

enum { MAX_LENGTH = 2100 };

static const struct {
  const char *name;
  halay_dtype dtype;
  int64_t shape[2];
} tensors[] = {{"embed.weight", HALAY_BF16, {3, 700}},
               {"head \"one\"/bias", HALAY_F32, {1, 3}},
               {"norm.mean", HALAY_F16, {2, 1}}};

enum { TRAINED = 2 };

static halay_optimizer *optimizer;
static halay_checkpoints *checkpoints;
static halay_sampler *sampler;
static halay_callbacks *callbacks;
static float values[MAX_LENGTH];

static void set_up(void) {
  OK(halay_init(NULL, &context));
  rank = halay_rank(context);
  OK(halay_optimizer_create(context, "lamb", NULL, &optimizer));
  for (size_t i = 0; i < COUNT(tensors); i++)
    OK(i < TRAINED ? halay_optimizer_add(optimizer, tensors[i].name, tensors[i].dtype,
                                         tensors[i].shape, 2, NULL)
                   : halay_optimizer_add_variable(optimizer, tensors[i].name, tensors[i].dtype,
                                                  tensors[i].shape, 2, NULL, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_optimizer_set_loss_scale(optimizer, &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS,
                                                                   .mode = HALAY_SCALE_DYNAMIC,
                                                                   .scale = 4, .period = 200}));
  OK(halay_sampler_create(context, 1000000, 1, NULL, &sampler));
  OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_callbacks_add_lr_warmup(callbacks, 1,
                                   &(halay_lr_warmup_options){HALAY_LR_WARMUP_DEFAULTS,
                                                              .start_divisor = 4,
                                                              .steps_per_epoch = 100}));
}

static void open_folder(const char *folder) {
  if (checkpoints) return;
  OK(halay_checkpoints_open(
      optimizer, folder,
      &(halay_checkpoints_options){HALAY_CHECKPOINTS_DEFAULTS, .every_steps = 1, .keep = 2},
      &checkpoints));
  OK(halay_checkpoints_track_sampler(checkpoints, "train", sampler));
  OK(halay_callbacks_add_checkpoint(callbacks, checkpoints));
}

static bool report(halay_status status) {
  if (status != HALAY_OK && rank == 0) printf("error %d: %s\n", (int)status, halay_last_error());
  return status == HALAY_OK;
}

/* Each batch has one sample, which goes to one rank, so no sum depends on the number of ranks. */
static void take_step(void) {
  halay_batch batch = {HALAY_BATCH_DEFAULTS};
  OK(halay_sampler_next(sampler, &batch));
  OK(halay_on_batch_begin(callbacks, batch.index));
  for (size_t i = 0; i < TRAINED; i++) {
    halay_param *param = halay_optimizer_param(optimizer, i);
    OK(halay_param_set_has_grad(param, batch.count > 0));
    if (batch.count > 0) noise_fill(values, MAX_LENGTH, (uint64_t)batch.samples[0] + i);
    put_floats(optimizer, halay_param_grad(param), tensors[i].dtype, values,
               halay_param_length(param));
  }
  OK(halay_set_sample_weight(optimizer, (double)batch.count));
  OK(halay_step(optimizer, NULL));
}

static void train(const char *folder, int64_t steps) {
  open_folder(folder);
  OK(halay_checkpoints_load(checkpoints, NULL, &(bool){false}));
  if (rank == 0) printf("from %" PRId64 "\n", halay_optimizer_steps_taken(optimizer));
  fflush(stdout);
  OK(halay_checkpoints_set_blob(checkpoints, "note", "hello", 5));
  OK(halay_on_train_begin(callbacks, NULL));
  OK(halay_on_epoch_begin(callbacks, 0));
  while (halay_optimizer_steps_taken(optimizer) < steps) {
    take_step();
    if (!report(halay_on_batch_end(callbacks, NULL))) return;
  }
  report(halay_on_train_end(callbacks, NULL));
}

static void print_state(void) {
  halay_loss_scale scale = {HALAY_LOSS_SCALE_DEFAULTS};
  const void *note = "";
  size_t note_bytes = 0;
  uint64_t hash = (uint64_t)halay_sampler_position(sampler);
  OK(halay_optimizer_get_loss_scale(optimizer, &scale));
  if (checkpoints) OK(halay_checkpoints_get_blob(checkpoints, "note", &note, &note_bytes));
  for (size_t i = 0; i < COUNT(tensors); i++) {
    static const char *const slots[] = {"m", "v", "master"};
    halay_param *param = halay_optimizer_param(optimizer, i);
    int64_t length = halay_param_length(param);
    get_floats(optimizer, values, halay_param_data(param), tensors[i].dtype, length);
    if (rank == 0) printf("last%zu=%.9g ", i, values[length - 1]);
    hash = hash_bytes(values, (size_t)length * sizeof *values, hash);
    for (size_t slot = 0; i < TRAINED && slot < COUNT(slots) - i; slot++) {
      OK(halay_param_read_state(param, slots[slot], values, length));
      hash = hash_bytes(values, (size_t)length * sizeof *values, hash);
    }
    if (rank == 0 && i == 0) printf("master=%.9g ", values[length - 1]);
  }
  if (rank == 0)
    printf("steps=%" PRId64 " scale=%g counter=%" PRId64 " note=%.*s hash=%016" PRIx64 "\n",
           halay_optimizer_steps_taken(optimizer), scale.scale, scale.counter, (int)note_bytes,
           note ? (const char *)note : "", hash);
}

static void print_schedule(const char *path) {
  halay_schedule *schedule = NULL;
  if (!report(halay_schedule_load(path, 0, 10, &schedule))) return;
  for (int64_t step = 0; step < 30; step += 7) {
    double lr = 0;
    OK(halay_schedule_rate(schedule, step, &lr));
    printf("%.6g ", lr);
  }
  halay_schedule_destroy(schedule);
}

static void write_logs(const char *folder, const char *name) {
  char path[256];
  halay_logs *logs = NULL;
  snprintf(path, sizeof path, "%s/metrics.csv", folder);
  OK(halay_logs_create(&logs));
  OK(halay_callbacks_add_csv_log(callbacks, path, 2));
  OK(halay_callbacks_add_tensorboard(callbacks, folder, 2));
  OK(halay_callbacks_add_progress(callbacks,
                                  &(halay_progress_options){HALAY_PROGRESS_DEFAULTS, .epochs = 2}));
  OK(halay_on_train_begin(callbacks, NULL));
  for (int64_t step = 0; step < 6; step++) {
    if (step % 3 == 0) OK(halay_on_epoch_begin(callbacks, step / 3));
    take_step();
    halay_logs_clear(logs);
    OK(halay_logs_set(logs, name, (double)step + rank));
    OK(halay_on_batch_end(callbacks, logs));
    if (step % 3 == 2) OK(halay_on_epoch_end(callbacks, logs));
  }
  OK(halay_on_train_end(callbacks, NULL));
  halay_logs_destroy(logs);
}

int main(int argc, char **argv) {
  setenv("CMOCKA_TEST_ABORT", "1", 1);
  set_up();
  for (char **word = argv + 1; word < argv + argc; word++) {
    const char *command = *word;
    if (strcmp(command, "print") == 0) {
      print_state();
      continue;
    }
    const char *path = *++word;
    halay_weights_options options = {HALAY_WEIGHTS_DEFAULTS,
                                     .allows_missing = strcmp(command, "some-weights") == 0};
    if (strcmp(command, "train") == 0) train(path, strtoll(*++word, NULL, 10));
    if (strcmp(command, "logs") == 0) write_logs(path, *++word);
    if (strcmp(command, "schedule") == 0) print_schedule(path);
    if (strstr(command, "weights")) report(halay_optimizer_load_weights(optimizer, path, &options));
    if (strcmp(command, "load") != 0) continue;
    open_folder("unused");
    report(halay_checkpoints_load(checkpoints, path, NULL));
  }
  halay_callbacks_destroy(callbacks);
  halay_sampler_destroy(sampler);
  return !report(halay_shutdown(context));
}
