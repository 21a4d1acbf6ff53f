/* Arguments: DEVICE FAMILY RANK FIRST_SITE. Repeats a scenario that uses most of the library. In
 * each run the next call site fails on RANK. The job ends when a context breaks, when no site is
 * left, or after MAX_RUNS. test_fault_injection.py reads the lines that RANK prints. */
#include "tests/faults/injector.h"

#include <halay/halay.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TRY(call)                                                                                  \
  do {                                                                                             \
    halay_status tried = (call);                                                                   \
    if (tried != HALAY_OK) return tried;                                                           \
  } while (0)

enum { LENGTH = 70000, SHORT_LENGTH = 9 };
/* NCCL's double limits the number of communicators that one process may create. */
enum { MAX_RUNS = 50 };

typedef struct scenario {
  halay_context *context;
  halay_optimizer *optimizer;
  halay_param *weight;
  halay_checkpoints *checkpoints;
  halay_sampler *sampler;
  halay_schedule *schedule;
  halay_callbacks *callbacks;
  halay_logs *logs;
  halay_handle *handle;
  char folder[64];
  double result;
} scenario;

static float values[LENGTH];

static halay_status make_optimizer(scenario *self) {
  TRY(halay_optimizer_create(self->context, "timm/lamb", NULL, &self->optimizer));
  halay_optimizer *optimizer = self->optimizer;
  TRY(halay_optimizer_add(optimizer, "w", HALAY_F32, (int64_t[]){LENGTH}, 1, &self->weight));
  TRY(halay_optimizer_add(optimizer, "bias", HALAY_BF16, (int64_t[]){SHORT_LENGTH}, 1, NULL));
  TRY(halay_optimizer_add_variable(optimizer, "count", HALAY_I32, NULL, 0, NULL, NULL));
  halay_group *muon = NULL;
  halay_param *matrix = NULL;
  TRY(halay_optimizer_add_preset_group(optimizer, "muon", &muon));
  TRY(halay_optimizer_add(optimizer, "matrix", HALAY_F32, (int64_t[]){3, 2}, 2, &matrix));
  TRY(halay_param_set_group(matrix, muon));
  TRY(halay_optimizer_set_patterns(optimizer, "no_decay", (const char *[]){"bias"}, 1));
  TRY(halay_optimizer_commit(optimizer));
  TRY(halay_schedule_cosine(0.1, 10, &self->schedule));
  TRY(halay_schedule_add_warmup(self->schedule, "shift", 1));
  TRY(halay_optimizer_set_schedule(optimizer, self->schedule));
  return halay_optimizer_set_schedule(optimizer, NULL); /* the warm-up callback sets the rate */
}

static halay_status make_callbacks(scenario *self) {
  halay_outfeed *queue = NULL;
  TRY(halay_sampler_create(self->context, 100, 10, NULL, &self->sampler));
  TRY(halay_checkpoints_open(self->optimizer, self->folder, NULL, &self->checkpoints));
  TRY(halay_checkpoints_track_sampler(self->checkpoints, "train", self->sampler));
  TRY(halay_checkpoints_set_blob(self->checkpoints, "note", "text", 4));
  TRY(halay_outfeed_create(self->context, 0, &queue));
  TRY(halay_optimizer_add_outfeed(
      self->optimizer, queue,
      &(halay_outfeed_options){HALAY_OUTFEED_DEFAULTS, .mode = "statistics"}));
  TRY(halay_logs_create(&self->logs));
  TRY(halay_callbacks_create(self->optimizer, &self->callbacks));
  TRY(halay_callbacks_add_broadcast(self->callbacks, 0));
  TRY(halay_callbacks_add_lr_warmup(self->callbacks, 1, NULL));
  TRY(halay_callbacks_add_outfeed(self->callbacks, queue, "norms"));
  TRY(halay_callbacks_add_metric_average(self->callbacks));
  TRY(halay_callbacks_add_early_stopping(self->callbacks, "norms", NULL));
  TRY(halay_callbacks_add_tensorboard(self->callbacks, self->folder, 2));
  return halay_callbacks_add_checkpoint(self->callbacks, self->checkpoints);
}

static halay_status train_batch(scenario *self) {
  halay_batch batch = {HALAY_BATCH_DEFAULTS};
  for (int i = 0; i < LENGTH; i++) values[i] = (float)(i % 7 + halay_rank(self->context));
  TRY(halay_sampler_next(self->sampler, &batch));
  TRY(halay_on_batch_begin(self->callbacks, batch.index));
  TRY(halay_zero_grad(self->optimizer));
  TRY(halay_upload(self->optimizer, halay_param_grad(self->weight), values, sizeof values));
  TRY(halay_accumulate(self->optimizer));
  TRY(halay_param_ready(self->weight));
  TRY(halay_step(self->optimizer, NULL));
  return halay_on_batch_end(self->callbacks, self->logs);
}

static halay_status train(scenario *self) {
  TRY(halay_on_train_begin(self->callbacks,
                           &(halay_loop){HALAY_LOOP_DEFAULTS, .steps_per_epoch = 2}));
  TRY(halay_on_epoch_begin(self->callbacks, 0));
  for (int batch = 0; batch < 2; batch++) TRY(train_batch(self));
  TRY(halay_join(self->context, NULL));
  TRY(halay_on_epoch_end(self->callbacks, self->logs));
  TRY(halay_on_train_end(self->callbacks, self->logs));
  TRY(halay_checkpoints_load(self->checkpoints, NULL, NULL));
  TRY(halay_param_read_state(self->weight, "m", values, LENGTH));
  TRY(halay_param_write_state(self->weight, "v", values, LENGTH));
  self->result = values[LENGTH - 1];
  TRY(halay_download(self->optimizer, values, halay_param_data(self->weight), sizeof values));
  self->result += values[1];
  return HALAY_OK;
}

/* The operations use the weights and their gradient as buffers, since those are on the device. */
static halay_status communicate(scenario *self) {
  halay_op op = {HALAY_OP_DEFAULTS,
                 .name = "tensor",
                 .shape = (int64_t[]){LENGTH},
                 .ndim = 1,
                 .input = halay_param_data(self->weight),
                 .on_gpu = halay_gpu_index(self->context) >= 0};
  TRY(halay_process_set_add(self->context, (int[]){0, 1}, 2, &op.process_set));
  for (op.kind = HALAY_ALLREDUCE; op.kind <= HALAY_BARRIER; op.kind++) {
    bool keeps_shape = op.kind == HALAY_ALLREDUCE || op.kind == HALAY_BROADCAST;
    op.output = keeps_shape ? halay_param_grad(self->weight) : NULL;
    halay_handle_free(self->handle);
    TRY(halay_submit(self->context, &op, 1, &self->handle));
    TRY(halay_wait(self->handle));
  }
  return halay_process_set_remove(op.process_set);
}

static halay_status call_whole_api(scenario *self, const char *device) {
  TRY(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device, .threads = 2,
                                  .timeline = "timeline.json", .log_level = "error",
                                  .ranks = (int[]){0, 1}, .rank_count = 2},
                 &self->context));
  TRY(make_optimizer(self));
  TRY(make_callbacks(self));
  TRY(train(self));
  return communicate(self);
}

static void report(int site, const char *stage, halay_status status) {
  const char *failed_function = injector_failed_function();
  if (failed_function)
    printf("%d %s %s %d %s\n", site, failed_function, stage, status,
           status ? halay_last_error() : "");
  fflush(stdout);
}

/* Returns whether the context was created and then shut down cleanly. */
static bool run_scenario(const char *device, int site, double *result) {
  scenario self = {0};
  snprintf(self.folder, sizeof self.folder, "site%d", site);
  halay_status status = call_whole_api(&self, device);
  report(site, "scenario", status);
  halay_handle_free(self.handle);
  halay_callbacks_destroy(self.callbacks);
  halay_logs_destroy(self.logs);
  halay_schedule_destroy(self.schedule);
  halay_sampler_destroy(self.sampler);
  if (status == HALAY_OK) *result = self.result;
  status = self.context ? halay_shutdown(self.context) : status;
  report(site, "shutdown", status);
  return self.context && status == HALAY_OK;
}

int main(int argc, char **argv) {
  int rank = 0;
  int threads = 0;
  if (argc != 5) return EXIT_FAILURE;
  PMPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threads);
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  bool is_target = rank == strtol(argv[3], NULL, 10);
  int site = (int)strtol(argv[4], NULL, 10);
  for (int has_injected = 1, end = site + MAX_RUNS; has_injected && site < end; site++) {
    double result = 0;
    size_t blocks = injector_live_blocks();
    injector_arm(argv[2], is_target ? site : 0);
    if (!run_scenario(argv[1], site, &result)) {
      /* The other rank sleeps, so the job ends in time only if the target rank did not hang. */
      if (!is_target) sleep(20);
      _exit(is_target ? EXIT_FAILURE : 2);
    }
    has_injected = injector_failed_function() != NULL;
    if (is_target) printf("%d end %zu %a\n", site, injector_live_blocks() - blocks, result);
    fflush(stdout);
    PMPI_Allreduce(MPI_IN_PLACE, &has_injected, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  }
  PMPI_Finalize();
  return EXIT_SUCCESS;
}
