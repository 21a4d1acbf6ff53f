/* A transport makes a kernel's source and destination pointers valid, one bucket at a time:
 *
 *   open -> test until done -> locate -> the kernel runs -> close -> test until done
 *
 * None of these blocks. All ranks open and close the same transfers in the same order. */
#ifndef HALAY_COLLECTIVES_TRANSPORT_HOST_TRANSPORT_H
#define HALAY_COLLECTIVES_TRANSPORT_HOST_TRANSPORT_H

#include "collectives/comm/exchange.h"

/* How many transfers may be under way at once. */
enum { MAX_TRANSFERS_IN_FLIGHT = 4 };

/* Zeroed memory of the same size on every rank, which a transport can move data from and to. */
typedef struct region {
  char *memory;
  size_t bytes;
  struct window *window; /* NULL for private memory */
} region;

/* Where a bucket lies, the same on every rank: rank r's shard is bytes starts[r] to ends[r] after
 * the offset. No region: that half is not wanted. */
typedef struct shard_map {
  const region *region;
  size_t offset;
  const size_t *starts, *ends;
} shard_map;

typedef struct transfer {
  shard_map reduce_scatter; /* each owner reads its shard from every rank's copy of this */
  shard_map allgather;      /* each owner's result reaches every other rank's copy of this */

  bool staged; /* the owner's result is not in its own `publish` unless located there */
  int buffer_index;

  /* For a transport that combines. `combine` sums one host's copies of an owner's shard, whose
   * elements are `width` bytes each, into elements of `partial_width`. */
  halay_status (*reduce_locally)(const struct transfer *self, int owner, const void *const *copies,
                                 int count, void *partial);
  void *user;
  size_t width, partial_width;

  uint64_t sequence; /* the transport's own */
  bool closed;
} transfer;

/* Pointers to the start of this rank's shard. The arrays have room for one entry per rank. */
typedef struct shard_pointers {
  const void *
      *sources; /* in rank order, with NULL for this rank's own; or each host's partial sum */
  void **destinations;
  int source_count, destination_count;
} shard_pointers;

typedef struct host_transport host_transport;

struct host_transport {
  /* Kernels work on other ranks' memory in place, so publishing costs no separate pass. */
  bool is_direct;
  /* Each host's copies are summed first. This rank's own shard must then be in `gather` too. */
  bool reduces_locally;
  size_t bucket_bytes;  /* the best size for a bucket */
  size_t staging_bytes; /* the most that one transfer copies through `staging` */
  region staging;       /* MAX_TRANSFERS_IN_FLIGHT times staging_bytes, once something needs it */
  size_t receive_buffer_bytes;

  /* Collective. HALAY_ERROR_RESOURCE leaves the set usable. */
  halay_status (*allocate)(host_transport *self, size_t bytes, region *memory);
  void (*release)(host_transport *self, region *memory);
  /* Optional and local: makes room for shards of this size, so that transfers allocate nothing. */
  halay_status (*reserve)(host_transport *self, size_t shard_bytes);

  halay_status (*open)(host_transport *self, transfer *bucket);
  void (*locate)(host_transport *self, const transfer *bucket, shard_pointers *pointers);
  halay_status (*close)(host_transport *self, transfer *bucket);
  /* Sets `pending` to a rank that the latest open or close still waits for, or to -1. */
  halay_status (*test)(host_transport *self, transfer *bucket, int *pending);

  /* Collective. `staging` has been released. */
  void (*destroy)(host_transport *self);
};

static inline size_t shard_bytes(const shard_map *where, int rank) {
  return where->ends[rank] - where->starts[rank];
}
/* In this rank's own copy. */
static inline char *shard_in(const shard_map *where, int rank) {
  return where->region->memory + where->offset + where->starts[rank];
}

#endif
