#include "collectives/transport/host/messages.h"

#include "collectives/comm/call_check.h"
#include "core/device/device.h"
#include "core/util.h"

#include <stdlib.h>

/* A shard is small enough to be still in cache when it is summed, and large enough that a message's
 * fixed cost does not count. The cap on a bucket keeps staging small, unless shards would get too
 * short. */
#define SHARD_BYTES (256 * KIB)
#define MAX_BUCKET_BYTES (4 * MIB)
#define MIN_SHARD_BYTES (16 * KIB)

typedef struct message_transport {
  host_transport base;
  communicator *comm;
  mpi_request *batches[MAX_IN_FLIGHT];
  void *received; /* for each transfer in flight, room for a shard from each peer */
  size_t shard_capacity;
} message_transport;

static message_transport *cast(host_transport *self) { return (message_transport *)self; }

static char *receive_buffer(host_transport *self, const transfer *bucket, int peer) {
  const comm_topology *topology = &cast(self)->comm->topology;
  int index = bucket->buffer_index * (topology->size - 1) + peer - (peer > topology->rank);
  return (char *)cast(self)->received + (size_t)index * cast(self)->shard_capacity;
}

static void message_release(host_transport *self, region *memory) {
  (void)self;
  host_allocator.release(&host_allocator, memory->memory, memory->bytes);
  *memory = (region){0};
}

static halay_status message_allocate(host_transport *self, size_t bytes, region *memory) {
  void *allocated = NULL;
  halay_status status =
      host_allocator.allocate(&host_allocator, bytes, "weights and gradients", &allocated);
  *memory = (region){.memory = allocated, .bytes = bytes};
  status = share_status(cast(self)->comm, status);
  if (status != HALAY_OK) message_release(self, memory);
  return status;
}

static halay_status message_reserve(host_transport *self, size_t bytes) {
  message_transport *messages = cast(self);
  if (bytes <= messages->shard_capacity) return HALAY_OK;
  size_t total = bytes * MAX_IN_FLIGHT * (size_t)(messages->comm->topology.size - 1);
  void *received = NULL;
  TRY(host_allocator.allocate(&host_allocator, total, "incoming gradients", &received));
  host_allocator.release(&host_allocator, messages->received, self->receive_buffer_bytes);
  messages->received = received;
  messages->shard_capacity = bytes;
  self->receive_buffer_bytes = total;
  return HALAY_OK;
}

static halay_status message_open(host_transport *self, transfer *bucket) {
  communicator *comm = cast(self)->comm;
  const shard_map *where = &bucket->reduce_scatter;
  for (int n = 0; where->region && n < comm->topology.size - 1; n++) {
    int peer = nth_peer(&comm->topology, n);
    TRY(batch_post(comm, cast(self)->batches[bucket->buffer_index], peer, TAG_REDUCE_SCATTER,
                   receive_buffer(self, bucket, peer), shard_bytes(where, comm->topology.rank),
                   shard_in(where, peer), shard_bytes(where, peer)));
  }
  return HALAY_OK;
}

static void message_locate(host_transport *self, const transfer *bucket, shard_pointers *pointers) {
  const comm_topology *topology = &cast(self)->comm->topology;
  for (int rank = 0; bucket->reduce_scatter.region && rank < topology->size; rank++)
    pointers->sources[pointers->source_count++] =
        rank == topology->rank ? NULL : receive_buffer(self, bucket, rank);
  if (bucket->allgather.region && bucket->staged)
    pointers->destinations[pointers->destination_count++] =
        shard_in(&bucket->allgather, topology->rank);
}

static halay_status message_close(host_transport *self, transfer *bucket) {
  communicator *comm = cast(self)->comm;
  int me = comm->topology.rank;
  bucket->closed = true;
  for (int n = 0; bucket->allgather.region && n < comm->topology.size - 1; n++) {
    int peer = nth_peer(&comm->topology, n);
    TRY(batch_post(comm, cast(self)->batches[bucket->buffer_index], peer, TAG_ALLGATHER,
                   shard_in(&bucket->allgather, peer), shard_bytes(&bucket->allgather, peer),
                   shard_in(&bucket->allgather, me), shard_bytes(&bucket->allgather, me)));
  }
  return HALAY_OK;
}

static halay_status message_test(host_transport *self, transfer *bucket, int *pending) {
  return batch_test(cast(self)->comm, cast(self)->batches[bucket->buffer_index], pending);
}

static void message_destroy(host_transport *self) {
  for (int i = 0; i < MAX_IN_FLIGHT; i++) free(cast(self)->batches[i]);
  host_allocator.release(&host_allocator, cast(self)->received, self->receive_buffer_bytes);
  free(self);
}

size_t message_bucket_bytes(const comm_topology *topology) {
  size_t ranks = (size_t)topology->size;
  return max_size(min_size(SHARD_BYTES * ranks, MAX_BUCKET_BYTES), MIN_SHARD_BYTES * ranks);
}

halay_status message_transport_create(communicator *comm, host_transport **result) {
  message_transport *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the message transport");
  size_t bucket_bytes = message_bucket_bytes(&comm->topology);
  *made = (message_transport){.base = {.bucket_bytes = bucket_bytes,
                                       .staging_bytes = bucket_bytes,
                                       .allocate = message_allocate,
                                       .release = message_release,
                                       .reserve = message_reserve,
                                       .open = message_open,
                                       .locate = message_locate,
                                       .close = message_close,
                                       .test = message_test,
                                       .destroy = message_destroy},
                              .comm = comm};
  for (int i = 0; i < MAX_IN_FLIGHT; i++) {
    made->batches[i] = batch_create(comm);
    if (made->batches[i]) continue;
    message_destroy(&made->base);
    return OUT_OF_MEMORY("the message transport");
  }
  *result = &made->base;
  return HALAY_OK;
}
