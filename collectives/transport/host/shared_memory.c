#include "collectives/transport/host/shared_memory.h"

#include "collectives/comm/call_check.h"
#include "core/util.h"

#include <stdlib.h>

typedef struct shared_transport {
  host_transport base;
  region counters;
  uint64_t transfers_opened;
} shared_transport;

static shared_transport *cast(host_transport *self) { return (shared_transport *)self; }

static halay_status shared_allocate(host_transport *self, size_t bytes, region *memory) {
  return window_create(self->comm, bytes, memory);
}

static halay_status shared_open(host_transport *self, transfer *one) {
  one->sequence = ++cast(self)->transfers_opened;
  counters_announce(&cast(self)->counters, self->comm->topology.rank, false, one->sequence);
  return HALAY_OK;
}

static void shared_locate(host_transport *self, const transfer *one, shard_pointers *pointers) {
  int me = self->comm->topology.rank;
  for (int rank = 0; rank < self->comm->topology.size; rank++) {
    if (one->reduce_scatter.region)
      pointers->sources[pointers->source_count++] =
          rank == me ? NULL : shard_in_window(&one->reduce_scatter, me, rank);
    if (one->allgather.region && rank != me)
      pointers->destinations[pointers->destination_count++] =
          shard_in_window(&one->allgather, me, rank);
  }
}

static halay_status shared_close(host_transport *self, transfer *one) {
  counters_announce(&cast(self)->counters, self->comm->topology.rank, true, one->sequence);
  return HALAY_OK;
}

static halay_status shared_test(host_transport *self, transfer *one, int *pending) {
  *pending = counters_find_behind(&cast(self)->counters, self->comm->topology.size, one->closed,
                                  one->sequence);
  return HALAY_OK;
}

static void shared_destroy(host_transport *self) {
  window_release(self, &cast(self)->counters);
  free(self);
}

halay_status shared_memory_transport_create(communicator *comm, host_transport **result) {
  shared_transport *made = malloc(sizeof *made);
  if (!made) return share_status(comm, OUT_OF_MEMORY("the shared-memory transport"));
  /* Buckets in a window are copied nowhere, so they are large: few tensors are split between
   * owners, and threads get long runs. */
  *made = (shared_transport){.base = {.comm = comm,
                                      .is_direct = true,
                                      .bucket_bytes = 64 * MIB,
                                      .staging_bytes = 1 * MIB,
                                      .allocate = shared_allocate,
                                      .release = window_release,
                                      .open = shared_open,
                                      .locate = shared_locate,
                                      .close = shared_close,
                                      .test = shared_test,
                                      .destroy = shared_destroy}};
  halay_status status = window_create(comm, sizeof(transfer_counters), &made->counters);
  if (status == HALAY_OK)
    *result = &made->base;
  else
    free(made);
  return status;
}
