/* A host transport reduce-scatters and allgathers one bucket at a time, around a kernel that the
 * caller runs on this rank's shard. The transport only makes the kernel's pointers valid:
 *
 *   open -> test until done -> locate -> the kernel runs -> close -> test until done
 *
 * None of these calls blocks. All ranks open and close the same transfers in the same order. */
#pragma once

#include "collectives/comm/exchange.h"

enum { MAX_IN_FLIGHT = 4 }; /* transfers at once */

/* Zeroed memory of the same size on every rank, which a transport can move data from and to. */
typedef struct region {
  char *memory;
  size_t bytes;
  struct window *window; /* NULL for private memory */
} region;

/* Where a bucket's shards lie, which is the same on every rank. Rank r's shard is the bytes from
 * starts[r] to ends[r] after `offset`. With no region, that phase of the transfer is skipped. */
typedef struct shard_map {
  const region *region;
  size_t offset;
  const size_t *starts, *ends;
} shard_map;

typedef struct transfer {
  shard_map reduce_scatter; /* each owner reads its shard from every rank's copy of this */
  shard_map allgather;      /* each owner's result reaches every other rank's copy of this */

  bool staged;      /* `locate` must add this rank's staging as a destination */
  int buffer_index; /* below MAX_IN_FLIGHT, and unique among the transfers in flight */

  /* For a transport with `reduces_locally`. This function sums one host's copies of an owner's
   * shard. The copies' elements have `width` bytes, and those of the partial sum have
   * `partial_width`. */
  halay_status (*reduce_locally)(const struct transfer *self, int owner, const void *const *copies,
                                 int count, void *partial);
  void *user;
  size_t width, partial_width;

  uint64_t sequence; /* set by the transport, which counts its transfers from 1 */
  bool closed;       /* the caller sets this before `close` */
} transfer;

/* Pointers to the start of this rank's shard. The arrays have room for one entry per rank. */
typedef struct shard_pointers {
  /* Either each rank's copy, with NULL for this rank's own, or each host's partial sum. */
  const void **sources;
  void **destinations;
  int source_count, destination_count;
} shard_pointers;

typedef struct host_transport host_transport;

struct host_transport {
  communicator *comm;
  /* Kernels work on the other ranks' memory in place, so the allgather costs no separate pass. */
  bool is_direct;
  /* Each host's copies are summed first. `reduce_scatter` must then hold this rank's own shard. */
  bool reduces_locally;
  size_t bucket_bytes;  /* the best size for a bucket */
  size_t staging_bytes; /* the most that one transfer copies through `staging` */
  region staging;       /* staging_bytes for each transfer in flight; allocated on first need */

  /* These are for a transport that sends messages. Each transfer in flight has its own request
   * lists, and an equal part of the receive buffer. */
  mpi_request *request_lists;
  char *receive_buffer;
  size_t receive_buffer_bytes, shard_capacity;

  /* Collective. HALAY_ERROR_RESOURCE leaves the communicator usable. */
  halay_status (*allocate)(host_transport *self, size_t bytes, region *memory);
  void (*release)(host_transport *self, region *memory);
  /* Optional and local. Makes room for shards of this size, so that transfers allocate nothing. */
  halay_status (*reserve)(host_transport *self, size_t shard_bytes);

  halay_status (*open)(host_transport *self, transfer *one);
  void (*locate)(host_transport *self, const transfer *one, shard_pointers *pointers);
  halay_status (*close)(host_transport *self, transfer *one);
  /* Sets `pending` to a rank that the latest open or close still waits for, or to -1. */
  halay_status (*test)(host_transport *self, transfer *one, int *pending);

  /* Collective. `staging` must have been released. */
  void (*destroy)(host_transport *self);
};

static inline size_t shard_bytes(const shard_map *where, int rank) {
  return where->ends[rank] - where->starts[rank];
}
/* Returns the address of `rank`'s shard in this rank's own copy of the bucket. */
static inline char *shard_in(const shard_map *where, int rank) {
  return where->region->memory + where->offset + where->starts[rank];
}
