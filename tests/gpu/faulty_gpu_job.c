/* A job in which rank 1's GPU or network fails as the arguments say. test_gpu.py reads what each
 * rank reports. */
#include "tests/gpu/layers.h"

#include <mpi.h>
#include <stdio.h>

static halay_status train(halay_optimizer *optimizer, bool blocks_in_cuda) {
  halay_status status = HALAY_OK;
  for (size_t i = LAYERS; i-- > 0 && status == HALAY_OK;)
    status = halay_param_ready(halay_optimizer_param(optimizer, i));
  if (status == HALAY_OK) status = halay_step(optimizer, NULL);
  if (status == HALAY_OK && blocks_in_cuda) cudaStreamSynchronize(NULL);
  return status == HALAY_OK ? halay_synchronize(optimizer) : status;
}

int main(int argc, char **argv) {
  if (argc != 3) return EXIT_FAILURE;
  const char *fault = argv[1];
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "cuda"}, &context));
  halay_optimizer *optimizer = layers_create("lamb", (halay_optimizer_options){0}, LAYERS, 1);
  MPI_Barrier(MPI_COMM_WORLD);
  if (halay_rank(context) == 1) {
    if (strcmp(fault, "cuda") == 0) faults.calls_until_error = strtoul(argv[2], NULL, 10);
    if (strcmp(fault, "network") == 0) faults.network = NETWORK_FAILS;
    if (strcmp(fault, "stall") == 0) faults.network = NETWORK_STALLS;
  }
  halay_status status = HALAY_OK;
  while (status == HALAY_OK) status = train(optimizer, strcmp(argv[2], "blocked") == 0);
  printf("step: %d %s\n", status, halay_last_error());
  /* This returns only if the communicator was aborted. */
  cudaDeviceSynchronize();
  printf("shutdown: %d\n", halay_shutdown(context));
  fflush(stdout);
  MPI_Barrier(MPI_COMM_WORLD);
  return EXIT_FAILURE;
}
