/* Breaks the rule of CUDA or NCCL that the argument names, or with "none" keeps them all.
 * test_gpu.py expects the doubles to end it. */
#include "tests/doubles/simt.h"

#include <mpi.h>
#include <nccl.h>
#include <stdbool.h>
#include <string.h>

enum { LENGTH = 64 };

static const char *broken_rule;
static int rank;

static bool breaks(const char *rule) { return strcmp(broken_rule, rule) == 0; }

static void settle(ncclComm_t comm) {
  for (ncclResult_t result = ncclInProgress; result == ncclInProgress;)
    ncclCommGetAsyncError(comm, &result);
}

static void kernel(simt_kernel unused, const void *parameter) {
  (void)unused;
  const float *memory = *(float *const *)parameter;
  simt_access(memory + breaks("alignment") + breaks("bounds") * 4 * LENGTH, 16, false);
  if (threadIdx.x > 0 || !breaks("shuffle")) simt_shuffle_down(~0U, 0, 1);
  if (threadIdx.x > 0 || !breaks("barrier")) simt_barrier();
}

static void use_cuda(float *memory, cudaStream_t stream) {
  float pageable = 0;
  if (breaks("host-read")) pageable = *(volatile float *)memory;
  if (breaks("pageable"))
    cudaMemcpyAsync(memory, &pageable, sizeof pageable, cudaMemcpyDefault, stream);
  if (breaks("missing-wait")) cudaMemsetAsync(memory, 0, 4, NULL);
  if (breaks("early-use")) cudaMallocAsync((void **)&memory, LENGTH, NULL);
  if (breaks("wrong-gpu")) cudaSetDevice(rank + 1);
  simt_launch((simt_kernel)kernel, kernel, (dim3){!breaks("empty-grid"), 1, 1}, (dim3){64, 1, 1},
              &memory, sizeof memory, stream);
}

static void use_nccl(ncclComm_t comm, float *memory, cudaStream_t stream) {
  for (int turn = 0; turn < 2; turn++) {
    if ((turn + breaks("order") * rank) % 2 == 0)
      ncclAllReduce(memory, memory + breaks("in-place"), LENGTH + breaks("count") * rank,
                    ncclFloat32, ncclSum, comm, stream);
    else
      ncclBroadcast(memory, memory, LENGTH, ncclFloat32, 0, comm, stream);
    if (breaks("stream-in-progress")) cudaMemsetAsync(memory, 0, 1, stream);
    if (!breaks("call-in-progress")) settle(comm);
    if (breaks("two-streams")) stream = NULL;
  }
}

int main(int argc, char **argv) {
  broken_rule = argv[argc - 1];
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
  settle(comm);
  if (breaks("second-communicator")) ncclCommInitRankConfig(&(ncclComm_t){0}, 2, id, rank, &config);

  if (!breaks("lazy-loading")) simt_load_kernel((simt_kernel)kernel);
  use_nccl(comm, memory, stream);
  use_cuda(memory, stream);
  cudaDeviceSynchronize();
  if (!breaks("finalize")) ncclCommFinalize(comm);
  settle(comm);
  ncclCommDestroy(comm);
  return MPI_Finalize();
}
