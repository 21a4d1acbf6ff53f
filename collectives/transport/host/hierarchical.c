#include "collectives/transport/host/hierarchical.h"

#include "collectives/comm/call_check.h"
#include "collectives/comm/setup.h"
#include "collectives/transport/host/messages.h"
#include "collectives/transport/host/shared_memory.h"
#include "core/device/device.h"
#include "core/util.h"

#include <stdlib.h>
#include <string.h>

typedef struct hierarchical_transport {
  host_transport base;
  communicator *host;
  const comm_topology *topology;
  int own_host;
  region counters;
  /* How many transfers have passed each stage: opened; reduced on this host and sent; closed; and
   * copied to this host's other ranks. */
  uint64_t opened, reduced, closed, delivered;
  transfer *in_flight[MAX_IN_FLIGHT]; /* indexed by sequence, modulo the array's length */
  const void **copies;
} hierarchical_transport;

static hierarchical_transport *cast(host_transport *self) { return (hierarchical_transport *)self; }

/* An owner keeps the same proxy on each host. If that host has more ranks than the owner's, the
 * proxy rotates from transfer to transfer instead, to spread the work. */
static int proxy_rank(const hierarchical_transport *self, const transfer *one, int owner,
                      int host) {
  const comm_topology *topology = self->topology;
  uint64_t size = (uint64_t)host_size(topology, host);
  uint64_t rotation =
      size > (uint64_t)host_size(topology, topology->hosts[owner]) ? one->sequence : 0;
  return topology->by_host[topology->host_starts[host] +
                           (int)(((uint64_t)topology->local_ranks[owner] + rotation) % size)];
}

static bool is_proxy_for(const hierarchical_transport *self, const transfer *one, int owner) {
  return self->topology->hosts[owner] != self->own_host &&
         proxy_rank(self, one, owner, self->own_host) == self->topology->rank;
}

static size_t partial_bytes(const transfer *one, int owner) {
  return shard_bytes(&one->reduce_scatter, owner) / one->width * one->partial_width;
}

/* A transfer has room for each host's partial sum of this rank's shard, and then a send buffer for
 * the partial sums that this rank makes. With `host` equal to the host count, this returns the send
 * buffer. */
static char *partial_sum_from(const hierarchical_transport *self, const transfer *one, int host) {
  return self->base.receive_buffer +
         (size_t)one->buffer_index * (self->base.receive_buffer_bytes / MAX_IN_FLIGHT) +
         (size_t)host * self->base.shard_capacity;
}

/* ---- The reduce-scatter. */

static halay_status hosts_open(host_transport *base, transfer *one) {
  hierarchical_transport *self = cast(base);
  int me = self->topology->rank;
  one->sequence = ++self->opened;
  self->in_flight[one->sequence % MAX_IN_FLIGHT] = one;
  counters_announce(&self->counters, self->topology->local_rank, false, one->sequence);
  for (int host = 0; one->reduce_scatter.region && host < self->topology->host_count; host++)
    if (host != self->own_host)
      TRY(message_post(
          base, one, proxy_rank(self, one, me, host), TAG_FROM_PROXY,
          (sendrecv){.to = partial_sum_from(self, one, host), .to_bytes = partial_bytes(one, me)}));
  return HALAY_OK;
}

static halay_status reduce_locally(const hierarchical_transport *self, const transfer *one,
                                   int owner, void *partial) {
  if (partial_bytes(one, owner) == 0) return HALAY_OK;
  for (int i = 0; i < self->topology->local_size; i++)
    self->copies[i] = shard_in_window(&one->reduce_scatter, owner, i);
  return one->reduce_locally(one, owner, self->copies, self->topology->local_size, partial);
}

static halay_status reduce_and_send(const hierarchical_transport *self, const transfer *one) {
  if (!one->reduce_scatter.region) return HALAY_OK;
  char *send_buffer = partial_sum_from(self, one, self->topology->host_count);
  for (int n = 0; n < self->topology->size - 1; n++) {
    int owner = nth_peer(self->topology, n);
    if (!is_proxy_for(self, one, owner)) continue;
    TRY(reduce_locally(self, one, owner, send_buffer));
    TRY(message_post(&self->base, one, owner, TAG_FROM_PROXY,
                     (sendrecv){.from = send_buffer, .from_bytes = partial_bytes(one, owner)}));
    send_buffer += round_up(partial_bytes(one, owner), DEVICE_ALIGNMENT);
  }
  return reduce_locally(self, one, self->topology->rank,
                        partial_sum_from(self, one, self->own_host));
}

static void hosts_locate(host_transport *base, const transfer *one, shard_pointers *pointers) {
  const hierarchical_transport *self = cast(base);
  for (int host = 0; one->reduce_scatter.region && host < self->topology->host_count; host++)
    pointers->sources[pointers->source_count++] = partial_sum_from(self, one, host);
  if (one->allgather.region && one->staged)
    pointers->destinations[pointers->destination_count++] =
        shard_in(&one->allgather, self->topology->rank);
}

/* ---- The allgather. */

static void copy_to_local_ranks(const hierarchical_transport *self, const shard_map *where,
                                int owner) {
  for (int i = 0; i < self->topology->local_size; i++)
    if (i != self->topology->local_rank)
      memcpy(shard_in_window(where, owner, i), shard_in(where, owner), shard_bytes(where, owner));
}

static halay_status hosts_close(host_transport *base, transfer *one) {
  hierarchical_transport *self = cast(base);
  const shard_map *where = &one->allgather;
  int me = self->topology->rank;
  self->closed++;
  if (!where->region) return HALAY_OK;
  for (int owner = 0; owner < self->topology->size; owner++)
    if (is_proxy_for(self, one, owner))
      TRY(message_post(
          base, one, owner, TAG_TO_PROXY,
          (sendrecv){.to = shard_in(where, owner), .to_bytes = shard_bytes(where, owner)}));
  for (int n = 1; n < self->topology->host_count; n++)
    TRY(message_post(
        base, one, proxy_rank(self, one, me, (self->own_host + n) % self->topology->host_count),
        TAG_TO_PROXY,
        (sendrecv){.from = shard_in(where, me), .from_bytes = shard_bytes(where, me)}));
  copy_to_local_ranks(self, where, me);
  return HALAY_OK;
}

/* ---- Progress. Any test advances all transfers, so that several are always on the network. */

static int local_rank_behind(const hierarchical_transport *self, bool at_closing,
                             uint64_t sequence) {
  int local =
      counters_find_behind(&self->counters, self->topology->local_size, at_closing, sequence);
  return local < 0 ? -1
                   : self->topology->by_host[self->topology->host_starts[self->own_host] + local];
}

/* These two set `pending` to the rank that holds up the next transfer, if a rank does. */
static halay_status reduce_opened(hierarchical_transport *self, int *pending) {
  while (self->reduced < self->opened &&
         (*pending = local_rank_behind(self, false, self->reduced + 1)) < 0)
    TRY(reduce_and_send(self, self->in_flight[++self->reduced % MAX_IN_FLIGHT]));
  return HALAY_OK;
}

static halay_status deliver_closed(hierarchical_transport *self, int *pending) {
  while (self->delivered < self->closed) {
    transfer *one = self->in_flight[(self->delivered + 1) % MAX_IN_FLIGHT];
    TRY(message_test(&self->base, one, pending));
    if (*pending >= 0) break;
    for (int owner = 0; one->allgather.region && owner < self->topology->size; owner++)
      if (is_proxy_for(self, one, owner)) copy_to_local_ranks(self, &one->allgather, owner);
    counters_announce(&self->counters, self->topology->local_rank, true, ++self->delivered);
  }
  return HALAY_OK;
}

static halay_status hosts_test(host_transport *base, transfer *one, int *pending) {
  hierarchical_transport *self = cast(base);
  int holds_up_reduction = -1;
  int holds_up_delivery = -1;
  TRY(reduce_opened(self, &holds_up_reduction));
  TRY(deliver_closed(self, &holds_up_delivery));
  if (one->closed)
    *pending = self->delivered < one->sequence ? holds_up_delivery
                                               : local_rank_behind(self, true, one->sequence);
  else if (self->reduced < one->sequence)
    *pending = holds_up_reduction;
  else
    TRY(message_test(base, one, pending));
  return HALAY_OK;
}

/* ---- Memory. */

/* One host may be short of shared memory and the others not, so all hosts share the outcome. */
static halay_status hosts_allocate(host_transport *base, size_t bytes, region *memory) {
  *memory = (region){0};
  halay_status status = share_status(base->comm, window_create(cast(base)->host, bytes, memory));
  if (status != HALAY_OK) window_release(base, memory);
  return status;
}

/* The send buffer has room for a whole bucket, but most of its pages are never touched. */
static halay_status hosts_reserve(host_transport *base, size_t bytes) {
  const comm_topology *topology = &base->comm->topology;
  if (base->receive_buffer && bytes <= base->shard_capacity) return HALAY_OK;
  size_t capacity = round_up(bytes, DEVICE_ALIGNMENT);
  size_t send_buffer_bytes = base->bucket_bytes + (size_t)topology->size * DEVICE_ALIGNMENT;
  size_t total = MAX_IN_FLIGHT * ((size_t)topology->host_count * capacity + send_buffer_bytes);
  return message_replace_buffer(base, capacity, total, "partial sums");
}

static void hosts_destroy(host_transport *base) {
  hierarchical_transport *self = cast(base);
  if (comm_is_broken(base->comm)) return;
  window_release(base, &self->counters);
  if (self->host) comm_destroy(self->host);
  free(self->copies);
  message_destroy(base);
}

static halay_status allocate_buffers(hierarchical_transport *self) {
  communicator *comm = self->base.comm;
  const comm_topology *topology = self->topology;
  self->copies = calloc((size_t)topology->local_size, sizeof *self->copies);
  self->base.request_lists = message_requests_create(comm);
  TRY(share_status(
      comm, self->copies && self->base.request_lists ? HALAY_OK : OUT_OF_MEMORY("the transport")));
  TRY(comm_create_for_host(comm, &self->host));
  return hosts_allocate(&self->base, sizeof(transfer_counters), &self->counters);
}

halay_status hierarchical_transport_create(communicator *comm, host_transport **result) {
  hierarchical_transport *made = malloc(sizeof *made);
  if (!made) return share_status(comm, OUT_OF_MEMORY("the transport"));
  const comm_topology *topology = &comm->topology;
  *made = (hierarchical_transport){.base = {.comm = comm,
                                            .reduces_locally = true,
                                            .bucket_bytes = message_bucket_bytes(topology),
                                            .staging_bytes = message_bucket_bytes(topology),
                                            .allocate = hosts_allocate,
                                            .release = window_release,
                                            .reserve = hosts_reserve,
                                            .open = hosts_open,
                                            .locate = hosts_locate,
                                            .close = hosts_close,
                                            .test = hosts_test,
                                            .destroy = hosts_destroy},
                                   .topology = topology,
                                   .own_host = topology->hosts[topology->rank]};
  halay_status status = allocate_buffers(made);
  if (status == HALAY_OK)
    *result = &made->base;
  else
    hosts_destroy(&made->base);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): it stays allocated if `comm` is broken */
}
