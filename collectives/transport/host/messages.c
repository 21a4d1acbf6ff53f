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

/* Over TCP, MPI sends up to 64 KiB at once. A longer message needs a handshake, which queues behind
 * other data and leaves the link idle. So between hosts a shard travels in short pieces. */
#define PIECE_BYTES (60 * KIB)
enum { MAX_PIECES = 10 };

static mpi_request *requests_of(const host_transport *self, const transfer *one, size_t piece) {
  return nth_request_list(self->comm, self->request_lists,
                          one->buffer_index * MAX_PIECES + (int)piece);
}

mpi_request *message_requests_create(const communicator *comm) {
  return requests_create(comm, (size_t)MAX_IN_FLIGHT * MAX_PIECES);
}

/* Both ends of a message cut it alike, since each knows its length. */
static size_t piece_bytes(const host_transport *self, size_t bytes) {
  if (self->comm->topology.host_count == 1) return bytes;
  return max_size(PIECE_BYTES, divide_up(bytes, MAX_PIECES));
}

halay_status message_post(const host_transport *self, const transfer *one, int peer, int tag,
                          sendrecv what) {
  size_t in_bytes = piece_bytes(self, what.to_bytes);
  size_t out_bytes = piece_bytes(self, what.from_bytes);
  for (size_t i = 0; i < MAX_PIECES; i++) {
    sendrecv in = sendrecv_piece(what, i * in_bytes, in_bytes);
    sendrecv out = sendrecv_piece(what, i * out_bytes, out_bytes);
    TRY(requests_post(self->comm, requests_of(self, one, i), peer, tag, in.to, in.to_bytes,
                      out.from, out.from_bytes));
  }
  return HALAY_OK;
}

halay_status message_test(host_transport *self, transfer *one, int *pending) {
  *pending = -1;
  for (size_t i = 0; i < MAX_PIECES && *pending < 0; i++)
    TRY(requests_test(self->comm, requests_of(self, one, i), pending));
  return HALAY_OK;
}

/* Each transfer in flight has room for a shard from each peer. */
static char *shard_from(const host_transport *self, const transfer *one, int peer) {
  const comm_topology *topology = &self->comm->topology;
  int index = one->buffer_index * (topology->size - 1) + peer - (peer > topology->rank);
  return self->receive_buffer + (size_t)index * self->shard_capacity;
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
  status = share_status(self->comm, status);
  if (status != HALAY_OK) message_release(self, memory);
  return status;
}

halay_status message_replace_buffer(host_transport *self, size_t capacity, size_t total_bytes,
                                    const char *what) {
  void *memory = NULL;
  TRY(host_allocator.allocate(&host_allocator, total_bytes, what, &memory));
  host_allocator.release(&host_allocator, self->receive_buffer, self->receive_buffer_bytes);
  self->receive_buffer = memory;
  self->receive_buffer_bytes = total_bytes;
  self->shard_capacity = capacity;
  return HALAY_OK;
}

static halay_status message_reserve(host_transport *self, size_t capacity) {
  if (capacity <= self->shard_capacity) return HALAY_OK;
  size_t total = capacity * MAX_IN_FLIGHT * (size_t)(self->comm->topology.size - 1);
  return message_replace_buffer(self, capacity, total, "incoming gradients");
}

static halay_status message_open(host_transport *self, transfer *one) {
  communicator *comm = self->comm;
  const shard_map *where = &one->reduce_scatter;
  for (int n = 0; where->region && n < comm->topology.size - 1; n++) {
    int peer = nth_peer(&comm->topology, n);
    TRY(message_post(self, one, peer, TAG_REDUCE_SCATTER,
                     (sendrecv){shard_in(where, peer), shard_bytes(where, peer),
                                shard_from(self, one, peer),
                                shard_bytes(where, comm->topology.rank)}));
  }
  return HALAY_OK;
}

static void message_locate(host_transport *self, const transfer *one, shard_pointers *pointers) {
  const comm_topology *topology = &self->comm->topology;
  for (int rank = 0; one->reduce_scatter.region && rank < topology->size; rank++)
    pointers->sources[pointers->source_count++] =
        rank == topology->rank ? NULL : shard_from(self, one, rank);
  if (one->allgather.region && one->staged)
    pointers->destinations[pointers->destination_count++] =
        shard_in(&one->allgather, topology->rank);
}

static halay_status message_close(host_transport *self, transfer *one) {
  communicator *comm = self->comm;
  int me = comm->topology.rank;
  const shard_map *where = &one->allgather;
  for (int n = 0; where->region && n < comm->topology.size - 1; n++) {
    int peer = nth_peer(&comm->topology, n);
    TRY(message_post(self, one, peer, TAG_ALLGATHER,
                     (sendrecv){shard_in(where, me), shard_bytes(where, me), shard_in(where, peer),
                                shard_bytes(where, peer)}));
  }
  return HALAY_OK;
}

void message_destroy(host_transport *self) {
  free(self->request_lists);
  host_allocator.release(&host_allocator, self->receive_buffer, self->receive_buffer_bytes);
  free(self);
}

size_t message_bucket_bytes(const comm_topology *topology) {
  size_t ranks = (size_t)topology->size;
  return max_size(min_size(SHARD_BYTES * ranks, MAX_BUCKET_BYTES), MIN_SHARD_BYTES * ranks);
}

halay_status message_transport_create(communicator *comm, host_transport **result) {
  host_transport *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the message transport");
  *made = (host_transport){.comm = comm,
                           .bucket_bytes = message_bucket_bytes(&comm->topology),
                           .staging_bytes = message_bucket_bytes(&comm->topology),
                           .request_lists = message_requests_create(comm),
                           .allocate = message_allocate,
                           .release = message_release,
                           .reserve = message_reserve,
                           .open = message_open,
                           .locate = message_locate,
                           .close = message_close,
                           .test = message_test,
                           .destroy = message_destroy};
  if (!made->request_lists) {
    free(made);
    return OUT_OF_MEMORY("the message transport");
  }
  *result = made;
  return HALAY_OK;
}
