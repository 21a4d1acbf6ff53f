/* How many transfers each rank of a host has opened and closed, in a window. Release and acquire on
 * these order the data. */
#ifndef HALAY_COLLECTIVES_TRANSPORT_HOST_COUNTERS_H
#define HALAY_COLLECTIVES_TRANSPORT_HOST_COUNTERS_H

#include "collectives/mpi/window.h"

#include <stdatomic.h>

typedef struct transfer_counters {
  _Atomic uint64_t opened, closed;
} transfer_counters;

static inline _Atomic uint64_t *counter_of(const window *all, int rank, bool at_closing) {
  transfer_counters *theirs = (transfer_counters *)window_part(all, rank);
  return at_closing ? &theirs->closed : &theirs->opened;
}

static inline void counters_announce(const window *all, int rank, bool at_closing,
                                     uint64_t sequence) {
  atomic_store_explicit(counter_of(all, rank, at_closing), sequence, memory_order_release);
}

/* A rank that has not got that far, or -1. */
static inline int counters_find_behind(const window *all, int ranks, bool at_closing,
                                       uint64_t sequence) {
  int rank = ranks - 1;
  while (rank >= 0 &&
         atomic_load_explicit(counter_of(all, rank, at_closing), memory_order_acquire) >= sequence)
    rank--;
  return rank;
}

#endif
