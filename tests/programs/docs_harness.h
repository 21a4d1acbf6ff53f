/* Defines the names that the docs' C examples use without declaring them. test_docs.py includes
 * this file, and wraps each example in a main. */
#include <halay/halay.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

halay_context *context;
halay_optimizer *optimizer;
halay_param *param, *weight[1];
halay_callbacks *callbacks;
halay_checkpoints *checkpoints;
halay_sampler *sampler;
halay_outfeed *queue;
halay_logs *logs;
halay_step_report report = {HALAY_STEP_REPORT_DEFAULTS};
MPI_Comm comm;
void *stream;
float loss;
int64_t ids[2], count = 2, my_batches = 2;
int layers = 1;
size_t records;
bool was_found;

/* The examples leave out error checks, but any failure leaves a message in halay_last_error. */
void finish(void) {
  fputs(halay_last_error(), stderr);
  if (*halay_last_error() || halay_shutdown(context) != HALAY_OK) exit(EXIT_FAILURE);
  MPI_Finalize();
  exit(EXIT_SUCCESS);
}

void check(halay_status status) {
  if (status != HALAY_OK) finish();
}

void count_a_pass(void) {
  static int passes;
  if (++passes == 11) finish();
}
#define forward(...) count_a_pass()
#define backward(...) count_a_pass()
#define train_one_batch(...) (count_a_pass(), halay_step(optimizer, NULL))

void set_up_mpi(void) {
  MPI_Init(NULL, NULL);
  comm = MPI_COMM_WORLD;
}

void set_up_model(void) {
  halay_optimizer_create(context, "lamb", NULL, &optimizer);
  halay_optimizer_add(optimizer, "fc2", HALAY_F32, &count, 1, weight);
  halay_optimizer_commit(optimizer);
  halay_sampler_create(context, 10, 2, NULL, &sampler);
  halay_callbacks_create(optimizer, &callbacks);
}

void begin_epoch(void) {
  halay_on_train_begin(callbacks, NULL);
  halay_on_epoch_begin(callbacks, 0);
}
