/* Batches of messages, and the blocking exchanges of a process set. */
#include "collectives/comm/internal.h"
#include "core/util.h"

#include <limits.h>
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

static halay_status finish_batch(process_set *set, MPI_Request *batch) {
  for (wait_clock clock = {0};;) {
    int pending = -1;
    TRY(batch_test(set, batch, &pending));
    if (pending < 0) return HALAY_OK;
    TRY(set_idle(set, &clock, pending));
  }
}

/* Each rank's part of a buffer. */
typedef struct parts {
  char *buffer;
  const size_t *cuts; /* NULL if they are equal */
  size_t each;
} parts;

typedef struct stretch {
  char *start;
  size_t bytes;
} stretch;

static stretch stretch_of(const parts *all, int first, int end) {
  size_t from = all->cuts ? all->cuts[first] : (size_t)first * all->each;
  return (stretch){all->buffer + from,
                   (all->cuts ? all->cuts[end] : (size_t)end * all->each) - from};
}

/* The `count` parts that end with that of `last`. They may wrap round, and so have two halves. */
static stretch half_of(const process_set *set, const parts *all, int last, int count, int half) {
  int first = last + 1 - count;
  if (half == 0) return stretch_of(all, first < 0 ? 0 : first, last + 1);
  return stretch_of(all, set->layout.size + (first < 0 ? first : 0), set->layout.size);
}

static halay_status relay(process_set *set, const parts *all) {
  const set_layout *layout = &set->layout;
  MPI_Request *batches[] = {set->requests, set->more_requests};
  for (int gap = 1; gap < layout->size; gap *= 2) {
    int from = rank_after(layout, layout->rank, -gap);
    for (int half = 0; half < 2; half++) {
      stretch in = half_of(set, all, from, relayed_parts(layout, gap), half);
      stretch out = half_of(set, all, layout->rank, relayed_parts(layout, gap), half);
      TRY(batch_post(set, batches[half], from, TAG_CONTROL, in.start, in.bytes, NULL, 0));
      TRY(batch_post(set, batches[half], rank_after(layout, layout->rank, gap), TAG_CONTROL, NULL,
                     0, out.start, out.bytes));
    }
    for (int half = 0; half < 2; half++) TRY(finish_batch(set, batches[half]));
  }
  return HALAY_OK;
}

/* Point to point rather than MPI_Iallgather, so that a missed deadline can name the rank. */
static halay_status allgather(process_set *set, parts all) {
  if (set_is_relayed(set) && stretch_of(&all, 0, set->layout.size).bytes <= INT_MAX)
    return relay(set, &all);
  stretch mine = stretch_of(&all, set->layout.rank, set->layout.rank + 1);
  for (int n = 0; n < set->layout.size - 1; n++) {
    int peer = nth_peer(&set->layout, n);
    stretch theirs = stretch_of(&all, peer, peer + 1);
    TRY(batch_post(set, set->requests, peer, TAG_CONTROL, theirs.start, theirs.bytes, mine.start,
                   mine.bytes));
  }
  return finish_batch(set, set->requests);
}

halay_status set_allgather_ragged(process_set *set, void *buffer, const size_t *cuts) {
  return allgather(set, (parts){buffer, cuts, 0});
}

halay_status set_allgather(process_set *set, void *buffer, size_t bytes_each) {
  return allgather(set, (parts){buffer, NULL, bytes_each});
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
    TRY(finish_batch(set, set->requests));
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
