#include "collectives/comm/exchange.h"

#include "core/util.h"

#include <limits.h>
#include <stdlib.h>

/* Long messages go in pieces, because MPI's counts are ints. The deadline applies to each piece. */
#define PIECE_BYTES (64 * MIB)

halay_status comm_await_request(communicator *comm, mpi_request *request) {
  for (wait_clock clock = {0};;) {
    bool is_done = false;
    TRY_MPI(comm, mpi_poll(request, &is_done));
    if (is_done) return HALAY_OK;
    TRY(comm_idle(comm, &clock, ANY_RANK));
  }
}

mpi_request *requests_create(const communicator *comm, size_t count) {
  return calloc(2 * (size_t)comm->topology.size * count, sizeof(mpi_request));
}

halay_status requests_post(communicator *comm, mpi_request *requests, int peer, int tag,
                           void *receive, size_t receive_bytes, const void *send,
                           size_t send_bytes) {
  if (receive_bytes > 0)
    TRY_MPI(comm, mpi_post_receive(comm->mpi, receive, receive_bytes, peer, tag, &requests[peer]));
  if (send_bytes > 0)
    TRY_MPI(comm, mpi_post_send(comm->mpi, send, send_bytes, peer, tag,
                                &requests[comm->topology.size + peer]));
  return HALAY_OK;
}

halay_status requests_test(communicator *comm, mpi_request *requests, int *pending) {
  int size = comm->topology.size;
  for (int i = 0; i < 2 * size; i++) {
    if (!requests[i].pointer) continue;
    bool is_done = false;
    TRY_MPI(comm, mpi_poll(&requests[i], &is_done));
    *pending = i % size;
    if (!is_done) return HALAY_OK;
  }
  *pending = -1;
  return HALAY_OK;
}

static halay_status requests_wait(communicator *comm, mpi_request *requests) {
  for (wait_clock clock = {0};;) {
    int pending = -1;
    TRY(requests_test(comm, requests, &pending));
    if (pending < 0) return HALAY_OK;
    TRY(comm_idle(comm, &clock, pending));
  }
}

/* A buffer with one part for each rank. */
typedef struct parts {
  char *buffer;
  const size_t *cuts; /* NULL if every part has `each` bytes */
  size_t each;
} parts;

typedef struct byte_range {
  char *start;
  size_t bytes;
} byte_range;

static byte_range range_of(const parts *all, int first, int end) {
  size_t from = all->cuts ? all->cuts[first] : (size_t)first * all->each;
  return (byte_range){all->buffer + from,
                      (all->cuts ? all->cuts[end] : (size_t)end * all->each) - from};
}

/* Takes the `count` parts that end with the part of rank `last`. They may wrap round the end of the
 * buffer, so they are two ranges, and `half` picks one. */
static byte_range half_of(const communicator *comm, const parts *all, int last, int count,
                          int half) {
  int first = last + 1 - count;
  if (half == 0) return range_of(all, first < 0 ? 0 : first, last + 1);
  return range_of(all, comm->topology.size + (first < 0 ? first : 0), comm->topology.size);
}

static halay_status relay(communicator *comm, const parts *all) {
  const comm_topology *topology = &comm->topology;
  mpi_request *request_lists[] = {comm->requests, nth_request_list(comm, comm->requests, 1)};
  for (int gap = 1; gap < topology->size; gap *= 2) {
    int from = rank_after(topology, topology->rank, -gap);
    int to = rank_after(topology, topology->rank, gap);
    for (int half = 0; half < 2; half++) {
      byte_range in = half_of(comm, all, from, relayed_parts(topology, gap), half);
      byte_range out = half_of(comm, all, topology->rank, relayed_parts(topology, gap), half);
      TRY(requests_post(comm, request_lists[half], from, TAG_CONTROL, in.start, in.bytes, NULL, 0));
      TRY(requests_post(comm, request_lists[half], to, TAG_CONTROL, NULL, 0, out.start, out.bytes));
    }
    for (int half = 0; half < 2; half++) TRY(requests_wait(comm, request_lists[half]));
  }
  return HALAY_OK;
}

/* This uses sends and receives rather than MPI_Iallgather, so that a missed deadline can name the
 * rank. */
static halay_status allgather(communicator *comm, parts all) {
  if (comm_is_relayed(comm) && range_of(&all, 0, comm->topology.size).bytes <= INT_MAX)
    return relay(comm, &all);
  byte_range mine = range_of(&all, comm->topology.rank, comm->topology.rank + 1);
  for (int n = 0; n < comm->topology.size - 1; n++) {
    int peer = nth_peer(&comm->topology, n);
    byte_range theirs = range_of(&all, peer, peer + 1);
    TRY(requests_post(comm, comm->requests, peer, TAG_CONTROL, theirs.start, theirs.bytes,
                      mine.start, mine.bytes));
  }
  return requests_wait(comm, comm->requests);
}

halay_status comm_allgather_ragged(communicator *comm, void *buffer, const size_t *cuts) {
  return allgather(comm, (parts){buffer, cuts, 0});
}

halay_status comm_allgather(communicator *comm, void *buffer, size_t bytes_each) {
  return allgather(comm, (parts){buffer, NULL, bytes_each});
}

halay_status comm_exchange(communicator *comm, const sendrecv *sendrecvs) {
  for (size_t at = 0, longest = 1; at < longest; at += PIECE_BYTES) {
    for (int n = 0; n < comm->topology.size - 1; n++) {
      int peer = nth_peer(&comm->topology, n);
      sendrecv piece = sendrecv_piece(sendrecvs[peer], at, PIECE_BYTES);
      longest = max_size(longest, max_size(sendrecvs[peer].from_bytes, sendrecvs[peer].to_bytes));
      TRY(requests_post(comm, comm->requests, peer, TAG_CONTROL, piece.to, piece.to_bytes,
                        piece.from, piece.from_bytes));
    }
    TRY(requests_wait(comm, comm->requests));
  }
  return HALAY_OK;
}

sendrecv sendrecv_piece(sendrecv whole, size_t at, size_t most) {
  sendrecv piece = {0};
  if (at < whole.from_bytes) piece.from = (const char *)whole.from + at;
  if (at < whole.from_bytes) piece.from_bytes = min_size(most, whole.from_bytes - at);
  if (at < whole.to_bytes) piece.to = (char *)whole.to + at;
  if (at < whole.to_bytes) piece.to_bytes = min_size(most, whole.to_bytes - at);
  return piece;
}

halay_status comm_broadcast(communicator *comm, void *buffer, size_t bytes, int root) {
  for (size_t at = 0; at < bytes && comm->topology.size > 1; at += PIECE_BYTES) {
    TRY_MPI(comm, mpi_post_broadcast(comm->mpi, (char *)buffer + at,
                                     min_size(PIECE_BYTES, bytes - at), root, &comm->requests[0]));
    TRY(comm_await_request(comm, &comm->requests[0]));
  }
  return HALAY_OK;
}

halay_status comm_merge_bits(communicator *comm, uint8_t *bits, size_t bytes) {
  if (comm->topology.size == 1) return HALAY_OK;
  TRY_MPI(comm, mpi_post_bitwise_or(comm->mpi, bits, bytes, &comm->requests[0]));
  return comm_await_request(comm, &comm->requests[0]);
}
