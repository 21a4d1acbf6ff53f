/* Several hosts, with shared memory inside each, so that a byte crosses the network once for each
 * host.
 *
 * On every other host, an owner has a carrier. The carrier sums its host's copies of the owner's
 * shard and sends the sum; later it receives the result, and copies it to the rest of its host. The
 * owner does the same for its own host. So between open and close, a shard's bytes on a host have
 * one user, and the two counters of the shared-memory transport order them in the same way. */
#include "collectives/transport/host/transport.h"

#include "collectives/comm/call_check.h"
#include "collectives/comm/internal.h"
#include "collectives/transport/host/counters.h"
#include "core/device/device.h"
#include "core/util.h"

#include <stdlib.h>
#include <string.h>

typedef struct hosts_transport {
  transport base;
  process_set *set, *host;
  const set_layout *layout;
  int own_host;
  window *counters;
  /* How many transfers have been opened; combined and sent; closed; and handed round this host. */
  uint64_t opened, combined, closed, delivered;
  transfer *under_way[TRANSFER_SLOTS]; /* by ticket */
  MPI_Request *batches[TRANSFER_SLOTS];
  const void **copies;
  /* For each slot: room for a partial sum of this rank's shard from each host, then for those it
   * sends. */
  char *boxes;
  size_t shard_capacity;
} hosts_transport;

static hosts_transport *cast(transport *self) { return (hosts_transport *)self; }

/* Ranks keep to the same partners, unless taking turns spreads the work of a smaller host's rank.
 */
static int carrier(const hosts_transport *self, const transfer *bucket, int owner, int host) {
  const set_layout *layout = self->layout;
  uint64_t size = (uint64_t)host_size(layout, host);
  uint64_t turn = size > (uint64_t)host_size(layout, layout->hosts[owner]) ? bucket->ticket : 0;
  return layout->by_host[layout->host_starts[host] +
                         (int)(((uint64_t)layout->local_ranks[owner] + turn) % size)];
}

static bool carries_for(const hosts_transport *self, const transfer *bucket, int owner) {
  return self->layout->hosts[owner] != self->own_host &&
         carrier(self, bucket, owner, self->own_host) == self->layout->rank;
}

static char *copy_of(const place *where, int owner, int local_rank) {
  return window_part(where->region->window, local_rank) + where->offset + where->starts[owner];
}

static size_t partial_bytes(const transfer *bucket, int owner) {
  return shard_bytes(&bucket->gather, owner) / bucket->width * bucket->partial_width;
}

/* Past the last host is the outbox. */
static char *inbox(const hosts_transport *self, const transfer *bucket, int host) {
  return self->boxes + (size_t)bucket->slot * (self->base.inbox_bytes / TRANSFER_SLOTS) +
         (size_t)host * self->shard_capacity;
}

/* ---- To the owners. */

static halay_status hosts_open(transport *base, transfer *bucket) {
  hosts_transport *self = cast(base);
  int me = self->layout->rank;
  bucket->ticket = ++self->opened;
  self->under_way[bucket->ticket % TRANSFER_SLOTS] = bucket;
  counters_announce(self->counters, self->layout->local_rank, false, bucket->ticket);
  for (int host = 0; bucket->gather.region && host < self->layout->host_count; host++)
    if (host != self->own_host)
      TRY(batch_post(self->set, self->batches[bucket->slot], carrier(self, bucket, me, host),
                     TAG_HOST_GATHER, inbox(self, bucket, host), partial_bytes(bucket, me), NULL,
                     0));
  return HALAY_OK;
}

static halay_status combine(const hosts_transport *self, const transfer *bucket, int owner,
                            void *partial) {
  if (partial_bytes(bucket, owner) == 0) return HALAY_OK;
  for (int i = 0; i < self->layout->local_size; i++)
    self->copies[i] = copy_of(&bucket->gather, owner, i);
  return bucket->combine(bucket, owner, self->copies, self->layout->local_size, partial);
}

static halay_status combine_and_send(const hosts_transport *self, const transfer *bucket) {
  if (!bucket->gather.region) return HALAY_OK;
  char *outbox = inbox(self, bucket, self->layout->host_count);
  for (int n = 0; n < self->layout->size - 1; n++) {
    int owner = nth_peer(self->layout, n);
    if (!carries_for(self, bucket, owner)) continue;
    TRY(combine(self, bucket, owner, outbox));
    TRY(batch_post(self->set, self->batches[bucket->slot], owner, TAG_HOST_GATHER, NULL, 0, outbox,
                   partial_bytes(bucket, owner)));
    outbox += round_up(partial_bytes(bucket, owner), DEVICE_ALIGNMENT);
  }
  return combine(self, bucket, self->layout->rank, inbox(self, bucket, self->own_host));
}

static void hosts_locate(transport *base, const transfer *bucket, shard_pointers *pointers) {
  const hosts_transport *self = cast(base);
  for (int host = 0; bucket->gather.region && host < self->layout->host_count; host++)
    pointers->sources[pointers->source_count++] = inbox(self, bucket, host);
  if (bucket->publish.region && bucket->staged)
    pointers->destinations[pointers->destination_count++] =
        shard_in(&bucket->publish, self->layout->rank);
}

/* ---- Back from them. */

static void hand_round(const hosts_transport *self, const place *where, int owner) {
  for (int i = 0; i < self->layout->local_size; i++)
    if (i != self->layout->local_rank)
      memcpy(copy_of(where, owner, i), shard_in(where, owner), shard_bytes(where, owner));
}

static halay_status hosts_close(transport *base, transfer *bucket) {
  hosts_transport *self = cast(base);
  const place *where = &bucket->publish;
  MPI_Request *batch = self->batches[bucket->slot];
  int me = self->layout->rank;
  bucket->closed = true;
  self->closed++;
  if (!where->region) return HALAY_OK;
  for (int owner = 0; owner < self->layout->size; owner++)
    if (carries_for(self, bucket, owner))
      TRY(batch_post(self->set, batch, owner, TAG_HOST_PUBLISH, shard_in(where, owner),
                     shard_bytes(where, owner), NULL, 0));
  for (int n = 1; n < self->layout->host_count; n++)
    TRY(batch_post(self->set, batch,
                   carrier(self, bucket, me, (self->own_host + n) % self->layout->host_count),
                   TAG_HOST_PUBLISH, NULL, 0, shard_in(where, me), shard_bytes(where, me)));
  hand_round(self, where, me);
  return HALAY_OK;
}

/* ---- Progress. Any test moves all transfers on, so that the network always has several. */

static int neighbour_behind(const hosts_transport *self, bool at_closing, uint64_t ticket) {
  int local = counters_find_behind(self->counters, self->layout->local_size, at_closing, ticket);
  return local < 0 ? -1 : self->layout->by_host[self->layout->host_starts[self->own_host] + local];
}

/* Each sets `pending` to the rank that holds up the next transfer, if one does. */
static halay_status combine_opened(hosts_transport *self, int *pending) {
  while (self->combined < self->opened &&
         (*pending = neighbour_behind(self, false, self->combined + 1)) < 0)
    TRY(combine_and_send(self, self->under_way[++self->combined % TRANSFER_SLOTS]));
  return HALAY_OK;
}

static halay_status deliver_closed(hosts_transport *self, int *pending) {
  while (self->delivered < self->closed) {
    const transfer *bucket = self->under_way[(self->delivered + 1) % TRANSFER_SLOTS];
    TRY(batch_test(self->set, self->batches[bucket->slot], pending));
    if (*pending >= 0) break;
    for (int owner = 0; bucket->publish.region && owner < self->layout->size; owner++)
      if (carries_for(self, bucket, owner)) hand_round(self, &bucket->publish, owner);
    counters_announce(self->counters, self->layout->local_rank, true, ++self->delivered);
  }
  return HALAY_OK;
}

static halay_status hosts_test(transport *base, transfer *bucket, int *pending) {
  hosts_transport *self = cast(base);
  int holds_up_combining = -1;
  int holds_up_delivery = -1;
  TRY(combine_opened(self, &holds_up_combining));
  TRY(deliver_closed(self, &holds_up_delivery));
  if (bucket->closed)
    *pending = self->delivered < bucket->ticket ? holds_up_delivery
                                                : neighbour_behind(self, true, bucket->ticket);
  else if (self->combined < bucket->ticket)
    *pending = holds_up_combining;
  else
    TRY(batch_test(self->set, self->batches[bucket->slot], pending));
  return HALAY_OK;
}

/* ---- Memory. */

/* One host may be short of shared memory, and the others not. */
static halay_status make_window(const hosts_transport *self, size_t bytes, window **result) {
  *result = NULL;
  halay_status status = agree_on_outcome(self->set, window_create(self->host, bytes, result));
  if (status == HALAY_OK || !*result) return status;
  window_destroy(self->host, *result);
  *result = NULL;
  return status;
}

static halay_status hosts_allocate(transport *base, size_t bytes, region *memory) {
  window *made = NULL;
  TRY(make_window(cast(base), bytes, &made));
  *memory = (region){window_part(made, cast(base)->layout->local_rank), bytes, made};
  return HALAY_OK;
}

static void hosts_release(transport *base, region *memory) {
  if (memory->window) window_destroy(cast(base)->host, memory->window);
  *memory = (region){0};
}

/* The outbox has room for a whole bucket, but most of that is never touched. */
static halay_status hosts_reserve(transport *base, size_t bytes) {
  hosts_transport *self = cast(base);
  if (self->boxes && bytes <= self->shard_capacity) return HALAY_OK;
  size_t capacity = round_up(bytes, DEVICE_ALIGNMENT);
  size_t outbox_bytes = base->bucket_bytes + (size_t)self->layout->size * DEVICE_ALIGNMENT;
  size_t total = TRANSFER_SLOTS * ((size_t)self->layout->host_count * capacity + outbox_bytes);
  void *boxes = NULL;
  TRY(host_device.allocate(&host_device, total, "partial sums", &boxes));
  host_device.release(&host_device, self->boxes, base->inbox_bytes);
  self->boxes = boxes;
  self->shard_capacity = capacity;
  base->inbox_bytes = total;
  return HALAY_OK;
}

static void hosts_destroy(transport *base) {
  hosts_transport *self = cast(base);
  if (set_is_broken(self->set)) return;
  if (self->counters) window_destroy(self->host, self->counters);
  if (self->host) set_destroy(self->host);
  for (int slot = 0; slot < TRANSFER_SLOTS; slot++) free(self->batches[slot]);
  host_device.release(&host_device, self->boxes, base->inbox_bytes);
  free(self->copies);
  free(self);
}

static halay_status equip(hosts_transport *self) {
  self->copies = calloc((size_t)self->layout->local_size, sizeof *self->copies);
  bool has_memory = self->copies;
  for (int slot = 0; slot < TRANSFER_SLOTS; slot++)
    has_memory &= (self->batches[slot] = batch_create(self->set)) != NULL;
  TRY(agree_on_outcome(self->set, has_memory ? HALAY_OK : OUT_OF_MEMORY("the transport")));
  TRY(set_create_for_host(self->set, &self->host));
  return make_window(self, sizeof(transfer_counters), &self->counters);
}

halay_status hosts_transport_create(process_set *set, transport **result) {
  hosts_transport *made = malloc(sizeof *made);
  if (!made) return agree_on_outcome(set, OUT_OF_MEMORY("the transport"));
  const set_layout *layout = &set->layout;
  *made = (hosts_transport){.base = {.combines = true,
                                     .bucket_bytes = message_bucket_bytes(layout),
                                     .staging_bytes = message_bucket_bytes(layout),
                                     .allocate = hosts_allocate,
                                     .release = hosts_release,
                                     .reserve = hosts_reserve,
                                     .open = hosts_open,
                                     .locate = hosts_locate,
                                     .close = hosts_close,
                                     .test = hosts_test,
                                     .destroy = hosts_destroy},
                            .set = set,
                            .layout = layout,
                            .own_host = layout->hosts[layout->rank]};
  halay_status status = equip(made);
  if (status == HALAY_OK)
    *result = &made->base;
  else
    hosts_destroy(&made->base);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): in a broken set it stays allocated */
}
