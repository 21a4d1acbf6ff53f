/* A job whose network stalls in a step. The program then waits in CUDA and reads its weights, as
 * torch.save would. The argument picks a variation, and test_gpu.py reads the output. */
#include "tests/gpu/layers.h"
#include "tests/support/device_memory.h"

#include <mpi.h>
#include <stdio.h>

static const char *variation;
static bool cancels;

static bool is(const char *name) { return strcmp(variation, name) == 0; }

static bool should_cancel(void *unused) {
  (void)unused;
  return cancels;
}

/* The weights are 0, and a step would change them. */
static halay_optimizer *make_optimizer(void) {
  static float ones[LAYER_LENGTH];
  for (int i = 0; i < LAYER_LENGTH; i++) ones[i] = 1;
  halay_optimizer *optimizer = NULL;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS,
                                     .strategy = is("replicated") ? "replicated" : "sharded"};
  OK(halay_optimizer_create(context, is("lamb") ? "lamb" : "adamw", &options, &optimizer));
  float *memory = device_floats(context, 2 * (size_t)LAYER_LENGTH);
  int64_t length = LAYER_LENGTH;
  OK(is("replicated") ? halay_optimizer_add(optimizer, "w", HALAY_F32, &length, 1, NULL)
                      : halay_optimizer_adopt(optimizer, "w", HALAY_F32, &length, 1, memory,
                                              memory + LAYER_LENGTH, NULL));
  OK(halay_optimizer_commit(optimizer));
  OK(halay_step(optimizer, NULL));
  OK(halay_upload(optimizer, grads_of(optimizer, "w"), ones, sizeof ones));
  OK(halay_synchronize(optimizer));
  return optimizer;
}

static int count_changed(const float *weights, float *pinned) {
  int changed = 0;
  cudaMemcpyAsync(pinned, weights, LAYER_LENGTH * sizeof *pinned, cudaMemcpyDefault, NULL);
  cudaStreamSynchronize(NULL);
  for (int i = 0; i < LAYER_LENGTH; i++) changed += pinned[i] != 0;
  return changed;
}

int main(int argc, char **argv) {
  variation = argv[argc - 1];
  /* In "peer-aborts", rank 1 has a long timeout, but rank 0's abort must end its kernels too. */
  int own = 0;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0});
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  if (is("peer-aborts") && own == 1) setenv("HALAY_TIMEOUT_SECONDS", "60", 1);
  OK(halay_init(
      &(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda", .should_cancel = should_cancel},
      &context));
  halay_optimizer *optimizer = make_optimizer();
  float *pinned = NULL;
  cudaHostAlloc((void **)&pinned, LAYER_LENGTH * sizeof *pinned, 0);
  halay_op op = {HALAY_OP_DEFAULTS, .name = "x", .output = device_floats(context, 1),
                 .on_gpu = true};
  OK(halay_process_set_add(context, (int[]){0, 1}, 2, &op.process_set));
  OK(halay_run(context, &op, 1));
  OK(halay_synchronize(optimizer));
  OK(halay_barrier(context, "all idle"));

  faults = (double_faults){.network = NETWORK_STALLS,
                           .abort_blocks = is("abort-blocks"),
                           .watchdog_blocks = is("watchdog-blocks")};
  /* This queues a kernel of the process set's communicator ahead of the step's NCCL kernels. */
  if (is("cancelled")) OK(halay_run(context, &op, 1));
  if (!is("idle")) OK(halay_step(optimizer, NULL));
  MPI_Barrier(MPI_COMM_WORLD);
  cancels = is("cancelled") || is("idle");
  if (cancels)
    printf("wait: %d\n", is("idle") ? halay_barrier(context, halay_rank(context) ? "a" : "b")
                                    : halay_synchronize(optimizer));
  printf("changed: %d\n", count_changed(weights_of(optimizer, "w"), pinned));
  printf("shutdown: %d\n", halay_shutdown(context));
  fflush(stdout);
  MPI_Barrier(MPI_COMM_WORLD);
  return EXIT_FAILURE;
}
