/* Ranks on one host: a kernel reads the other ranks' gradients and writes their weights in place.
 *
 * Each rank counts the transfers it has opened and closed. Opening the nth says "my copy of that
 * bucket is yours to read and write"; closing it says "I am done with all copies of my shard".
 * Shards are disjoint, so between the two no byte has more than one user. Transfers go in one order
 * on all ranks, so two counters stand for any number of them. */
#include "collectives/transport/host/transport.h"

#include "collectives/comm/call_check.h"
#include "collectives/transport/host/counters.h"
#include "core/util.h"

#include <stdlib.h>

typedef struct shared_transport {
  transport base;
  process_set *set;
  const set_layout *layout;
  window *counters;
  uint64_t tickets;
} shared_transport;

static shared_transport *cast(transport *self) { return (shared_transport *)self; }

static halay_status shared_allocate(transport *self, size_t bytes, region *memory) {
  window *made = NULL;
  TRY(window_create(cast(self)->set, bytes, &made));
  *memory = (region){window_part(made, cast(self)->layout->rank), bytes, made};
  return HALAY_OK;
}

static void shared_release(transport *self, region *memory) {
  if (memory->window) window_destroy(cast(self)->set, memory->window);
  *memory = (region){0};
}

static halay_status shared_open(transport *self, transfer *bucket) {
  bucket->ticket = ++cast(self)->tickets;
  counters_announce(cast(self)->counters, cast(self)->layout->rank, false, bucket->ticket);
  return HALAY_OK;
}

static void shared_locate(transport *self, const transfer *bucket, shard_pointers *pointers) {
  const set_layout *layout = cast(self)->layout;

  const place *gather = &bucket->gather;
  const place *publish = &bucket->publish;
  for (int rank = 0; rank < layout->size; rank++) {
    bool is_me = rank == layout->rank;
    if (gather->region)
      pointers->sources[pointers->source_count++] =
          is_me ? NULL
                : window_part(gather->region->window, rank) + gather->offset +
                      gather->starts[layout->rank];
    if (publish->region && !is_me)
      pointers->destinations[pointers->destination_count++] =
          window_part(publish->region->window, rank) + publish->offset +
          publish->starts[layout->rank];
  }
}

static halay_status shared_close(transport *self, transfer *bucket) {
  bucket->closed = true;
  counters_announce(cast(self)->counters, cast(self)->layout->rank, true, bucket->ticket);
  return HALAY_OK;
}

static halay_status shared_test(transport *self, transfer *bucket, int *pending) {
  *pending = counters_find_behind(cast(self)->counters, cast(self)->layout->size, bucket->closed,
                                  bucket->ticket);
  return HALAY_OK;
}

static void shared_destroy(transport *self) {
  window_destroy(cast(self)->set, cast(self)->counters);
  free(self);
}

halay_status shared_memory_transport_create(process_set *set, transport **result) {
  shared_transport *made = malloc(sizeof *made);
  if (!made) return agree_on_outcome(set, OUT_OF_MEMORY("the shared-memory transport"));
  /* Buckets in a window are copied nowhere, so they are large: few tensors are split between
   * owners, and threads get long runs. */
  *made = (shared_transport){.base = {.is_direct = true,
                                      .bucket_bytes = 64 * MIB,
                                      .staging_bytes = 1 * MIB,
                                      .allocate = shared_allocate,
                                      .release = shared_release,
                                      .open = shared_open,
                                      .locate = shared_locate,
                                      .close = shared_close,
                                      .test = shared_test,
                                      .destroy = shared_destroy},
                             .set = set,
                             .layout = set_layout_of(set)};
  halay_status status = window_create(set, sizeof(transfer_counters), &made->counters);
  if (status == HALAY_OK)
    *result = &made->base;
  else
    free(made);
  return status;
}
