/* Misuses CUDA or NCCL in the way that the argument names, or with "none" uses both correctly.
 * test_gpu.py expects the doubles to abort the program for each misuse. */
#include "tests/doubles/simt.h"

#include <mpi.h>
#include <nccl.h>
#include <stdbool.h>
#include <string.h>

enum { LENGTH = 64 };

static const char *chosen_misuse;
static int rank;

static bool misuses(const char *name) { return strcmp(chosen_misuse, name) == 0; }

static void wait_until_ready(ncclComm_t comm) {
  for (ncclResult_t result = ncclInProgress; result == ncclInProgress;)
    ncclCommGetAsyncError(comm, &result);
}

static void kernel(simt_kernel unused, const void *parameter) {
  (void)unused;
  const float *memory = *(float *const *)parameter;
  simt_access(memory + misuses("alignment") + misuses("bounds") * 4 * LENGTH, 16, false);
  if (threadIdx.x > 0 || !misuses("shuffle")) simt_shuffle_down(~0U, 0, 1);
  if (threadIdx.x > 0 || !misuses("barrier")) simt_barrier();
}

static void use_cuda(float *memory, cudaStream_t stream) {
  float pageable = 0;
  if (misuses("host-read")) pageable = *(volatile float *)memory;
  if (misuses("pageable"))
    cudaMemcpyAsync(memory, &pageable, sizeof pageable, cudaMemcpyDefault, stream);
  if (misuses("missing-wait")) cudaMemsetAsync(memory, 0, 4, NULL);
  if (misuses("early-use")) cudaMallocAsync((void **)&memory, LENGTH, NULL);
  if (misuses("wrong-gpu")) cudaSetDevice(rank + 1);
  simt_launch((simt_kernel)kernel, kernel, (dim3){!misuses("empty-grid"), 1, 1}, (dim3){64, 1, 1},
              &memory, sizeof memory, stream);
}

static void use_nccl(ncclComm_t comm, float *memory, cudaStream_t stream) {
  for (int call = 0; call < 2; call++) {
    if ((call + misuses("order") * rank) % 2 == 0)
      ncclAllReduce(memory, memory + misuses("in-place"), LENGTH + misuses("count") * rank,
                    ncclFloat32, ncclSum, comm, stream);
    else
      ncclBroadcast(memory, memory, LENGTH, ncclFloat32, 0, comm, stream);
    if (misuses("stream-in-progress")) cudaMemsetAsync(memory, 0, 1, stream);
    if (!misuses("call-in-progress")) wait_until_ready(comm);
    if (misuses("two-streams")) stream = NULL;
  }
}

int main(int argc, char **argv) {
  chosen_misuse = argv[argc - 1];
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  ncclUniqueId id = {0};
  if (rank == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = NULL;
  cudaStream_t stream = NULL;
  float *memory = NULL;
  cudaSetDevice(rank);
  cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
  cudaMalloc((void **)&memory, 2 * LENGTH * sizeof *memory);
  ncclCommInitRankConfig(&comm, 2, id, rank, &config);
  wait_until_ready(comm);
  if (misuses("second-communicator"))
    ncclCommInitRankConfig(&(ncclComm_t){0}, 2, id, rank, &config);

  if (!misuses("lazy-loading")) simt_load_kernel((simt_kernel)kernel);
  use_nccl(comm, memory, stream);
  use_cuda(memory, stream);
  cudaDeviceSynchronize();
  if (!misuses("finalize")) ncclCommFinalize(comm);
  wait_until_ready(comm);
  ncclCommDestroy(comm);
  return MPI_Finalize();
}
