/* Batches of messages, and the blocking exchanges of a process set. */
#include "collectives/mpi_set.h"
#include "core/util.h"

#include <stdlib.h>

/* MPI counts are ints, and the deadline applies to each piece. */
#define PIECE_BYTES (64 * MIB)

MPI_Request *batch_create(const process_set *set) {
  size_t count = 2 * (size_t)set->layout.size;
  MPI_Request *batch = malloc(count * sizeof(MPI_Request));
  for (size_t i = 0; batch && i < count; i++) batch[i] = MPI_REQUEST_NULL;
  return batch;
}

halay_status batch_post(process_set *set, MPI_Request *batch, int peer, int tag, void *receive,
                        size_t receive_bytes, const void *send, size_t send_bytes) {
  if (receive_bytes > 0)
    TRY_MPI(set, MPI_Irecv, receive, (int)receive_bytes, MPI_BYTE, peer, tag, set->comm,
            &batch[peer]);
  if (send_bytes > 0)
    TRY_MPI(set, MPI_Isend, send, (int)send_bytes, MPI_BYTE, peer, tag, set->comm,
            &batch[set->layout.size + peer]);
  return HALAY_OK;
}

halay_status batch_test(process_set *set, MPI_Request *batch, int *pending) {
  int size = set->layout.size;
  for (int i = 0; i < 2 * size; i++) {
    if (batch[i] == MPI_REQUEST_NULL) continue;
    int done = 0;
    TRY_MPI(set, MPI_Test, &batch[i], &done, MPI_STATUS_IGNORE);
    *pending = i % size;
    if (!done) return HALAY_OK;
  }
  *pending = -1;
  return HALAY_OK;
}

static halay_status finish_batch(process_set *set) {
  for (wait_clock clock = {0};;) {
    int pending = -1;
    TRY(batch_test(set, set->requests, &pending));
    if (pending < 0) return HALAY_OK;
    TRY(set_idle(set, &clock, pending));
  }
}

/* Point to point rather than MPI_Iallgather, so that a missed deadline can name the rank. */
static halay_status allgather(process_set *set, char *buffer, const size_t *cuts, size_t each) {
  int me = set->layout.rank;
  for (int n = 0; n < set->layout.size - 1; n++) {
    int peer = nth_peer(&set->layout, n);
    size_t theirs = cuts ? cuts[peer] : (size_t)peer * each;
    size_t mine = cuts ? cuts[me] : (size_t)me * each;
    TRY(batch_post(set, set->requests, peer, TAG_CONTROL, buffer + theirs,
                   cuts ? cuts[peer + 1] - theirs : each, buffer + mine,
                   cuts ? cuts[me + 1] - mine : each));
  }
  return finish_batch(set);
}

halay_status set_allgather_ragged(process_set *set, void *buffer, const size_t *cuts) {
  return allgather(set, buffer, cuts, 0);
}

halay_status set_allgather(process_set *set, void *buffer, size_t bytes_each) {
  return allgather(set, buffer, NULL, bytes_each);
}

halay_status set_exchange(process_set *set, const parcel *parcels) {
  for (size_t at = 0, longest = 1; at < longest; at += PIECE_BYTES) {
    for (int n = 0; n < set->layout.size - 1; n++) {
      int peer = nth_peer(&set->layout, n);
      parcel piece = parcel_piece(parcels[peer], at, PIECE_BYTES);
      longest = max_size(longest, max_size(parcels[peer].from_bytes, parcels[peer].to_bytes));
      TRY(batch_post(set, set->requests, peer, TAG_CONTROL, piece.to, piece.to_bytes, piece.from,
                     piece.from_bytes));
    }
    TRY(finish_batch(set));
  }
  return HALAY_OK;
}

parcel parcel_piece(parcel whole, size_t at, size_t most) {
  parcel piece = {0};
  if (at < whole.from_bytes) piece.from = (const char *)whole.from + at;
  if (at < whole.from_bytes) piece.from_bytes = min_size(most, whole.from_bytes - at);
  if (at < whole.to_bytes) piece.to = (char *)whole.to + at;
  if (at < whole.to_bytes) piece.to_bytes = min_size(most, whole.to_bytes - at);
  return piece;
}

halay_status set_broadcast(process_set *set, void *buffer, size_t bytes, int root) {
  for (size_t at = 0; at < bytes && set->layout.size > 1; at += PIECE_BYTES) {
    TRY_MPI(set, MPI_Ibcast, (char *)buffer + at, (int)min_size(PIECE_BYTES, bytes - at), MPI_BYTE,
            root, set->comm, &set->requests[0]);
    TRY(mpi_wait(set, &set->requests[0]));
  }
  return HALAY_OK;
}

halay_status set_merge_bits(process_set *set, uint8_t *bits, size_t bytes) {
  if (set->layout.size == 1) return HALAY_OK;
  TRY_MPI(set, MPI_Iallreduce, MPI_IN_PLACE, bits, (int)bytes, MPI_BYTE, MPI_BOR, set->comm,
          &set->requests[0]);
  return mpi_wait(set, &set->requests[0]);
}
