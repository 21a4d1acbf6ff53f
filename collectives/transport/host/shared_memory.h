/* The host transport for ranks on one host. A kernel reads the other ranks' gradients and writes
 * their weights in place, in a shared window.
 *
 * Each rank counts the transfers that it has opened and closed. By opening transfer n, a rank lets
 * the shards' owners read and write its copy of that bucket. By closing it, the rank says that it
 * is done with all copies of its own shard. Shards are disjoint, so in between no byte has more
 * than one user. Transfers go in one order on all ranks, so two counters serve for all. */
#pragma once

#include "collectives/transport/host/window.h"

/* Collective. */
halay_status shared_memory_transport_create(communicator *comm, host_transport **result);

/* Returns the address of `owner`'s shard in the copy of the bucket that belongs to `local_rank`. */
static inline char *shard_in_window(const shard_map *where, int owner, int local_rank) {
  return window_part(where->region->window, local_rank) + where->offset + where->starts[owner];
}

/* One for each rank, in a window. A release and an acquire on a counter order the buckets' data. */
typedef struct transfer_counters {
  _Atomic uint64_t opened, closed;
} transfer_counters;

static inline _Atomic uint64_t *counter_of(const region *all, int rank, bool at_closing) {
  transfer_counters *theirs = (transfer_counters *)window_part(all->window, rank);
  return at_closing ? &theirs->closed : &theirs->opened;
}

static inline void counters_announce(const region *all, int rank, bool at_closing,
                                     uint64_t sequence) {
  atomic_store_explicit(counter_of(all, rank, at_closing), sequence, memory_order_release);
}

/* A rank that has not got that far, or -1. */
static inline int counters_find_behind(const region *all, int ranks, bool at_closing,
                                       uint64_t sequence) {
  int rank = ranks - 1;
  while (rank >= 0 &&
         atomic_load_explicit(counter_of(all, rank, at_closing), memory_order_acquire) >= sequence)
    rank--;
  return rank;
}
