#include "collectives/transport/gpu/connect.h"

#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/nccl_transport.h"
#include "collectives/transport/gpu/pinned_transport.h"

#include <stdlib.h>
#include <string.h>

typedef struct rank_info {
  char uuid[GPU_UUID_BYTES];
  int nccl_version;
  int rank;
} rank_info;

static int compare_gpus(const void *a, const void *b) {
  int order = memcmp(((const rank_info *)a)->uuid, ((const rank_info *)b)->uuid, GPU_UUID_BYTES);
  return order ? order : ((const rank_info *)a)->rank - ((const rank_info *)b)->rank;
}

static halay_status compare_ranks(rank_info *all, int ranks) {
  for (int rank = 1; rank < ranks; rank++)
    if (all[rank].nccl_version != all[0].nccl_version)
      return FAIL(HALAY_ERROR_UNSUPPORTED, "rank %d has NCCL version %d, but rank %d has %d",
                  all[0].rank, all[0].nccl_version, all[rank].rank, all[rank].nccl_version);
  qsort(all, (size_t)ranks, sizeof *all, compare_gpus);
  for (int i = 1; i < ranks; i++)
    if (memcmp(all[i - 1].uuid, all[i].uuid, GPU_UUID_BYTES) == 0)
      return FAIL(HALAY_ERROR_UNSUPPORTED, "ranks %d and %d share a GPU, which NCCL does not allow",
                  all[i - 1].rank, all[i].rank);
  return HALAY_OK;
}

/* Collective. Gives the same answer on all ranks. */
static halay_status check_nccl_is_usable(const gpu_context *gpu, communicator *comm) {
  const comm_topology *topology = &comm->topology;
  nccl_library nccl = {0};
  rank_info *all = calloc((size_t)topology->size, sizeof *all);
  halay_status status =
      share_status(comm, all ? nccl_library_load(&nccl) : OUT_OF_MEMORY("the list of GPUs"));
  if (status == HALAY_OK) {
    all[topology->rank] =
        (rank_info){.nccl_version = nccl.version, .rank = comm_global_rank(comm, topology->rank)};
    memcpy(all[topology->rank].uuid, gpu->device->uuid, GPU_UUID_BYTES);
    status = comm_allgather(comm, all, sizeof *all);
  }
  if (status == HALAY_OK) status = compare_ranks(all, topology->size);
  comm_free_buffer(comm, all);
  return status;
}

static halay_status create_transport(gpu_context *gpu, communicator *comm,
                                     gpu_transport **transport) {
  const settings *chosen = gpu->settings;
  const comm_topology *topology = &comm->topology;
  if (chosen->transport == TRANSPORT_MESSAGES ||
      (topology->size == 1 && chosen->transport == TRANSPORT_AUTO))
    return pinned_transport_create(gpu, comm, transport);
  halay_status status = check_nccl_is_usable(gpu, comm);
  if (status == HALAY_OK) return nccl_transport_create(gpu, comm, transport);
  if (status != HALAY_ERROR_UNSUPPORTED || chosen->transport == TRANSPORT_NCCL) return status;
  /* If the transport over all ranks exists, this warning has been given already. */
  if (topology->rank == 0 && !gpu->transport)
    log_write(&chosen->log, HALAY_LOG_WARNING,
              "%s; GPU memory goes over MPI through pinned memory, which is slower",
              halay_last_error());
  return pinned_transport_create(gpu, comm, transport);
}

halay_status gpu_open_transport(gpu_context *self, communicator *comm, gpu_transport **transport) {
  if (self->settings->transport == TRANSPORT_SHARED_MEMORY)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the shared-memory transport is the CPU's; on GPUs use auto, nccl or messages");
  gpu_transport *made = NULL;
  halay_status status = create_transport(self, comm, &made);
  if (status == HALAY_OK) *transport = made;
  if (status != HALAY_OK && !comm_is_broken(comm)) gpu_close_transport(self, made);
  return status;
}

halay_status gpu_connect(gpu_context *self) {
  /* A lone rank's step uses a transport only if the settings name one, so one GPU can test it. */
  bool is_alone = self->comm->topology.size == 1;
  if (self->transport || (is_alone && self->settings->transport == TRANSPORT_AUTO)) return HALAY_OK;
  TRY(gpu_open_transport(self, self->comm, &self->transport));
  return gpu_switch_transport(self, self->transport);
}
