/* GPU memory over MPI: a piece at a time goes out to pinned memory, across, and back in.
 *
 * Each piece waits for the stream before MPI runs. That brings its own data out, and also sees the
 * previous piece in, so one pair of buffers is enough. */
#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/transport.h"
#include "core/util.h"

#include <stdlib.h>

#define BUFFER_BYTES (8 * MIB)

typedef struct pinned_link {
  gpu_link base;
  gpu *owner;
  process_set *set;
  size_t rank, ranks;
  char *outgoing, *incoming;
  parcel parcels[]; /* for each rank: one as given, and one in pinned memory */
} pinned_link;

static halay_status copy(const pinned_link *self, void *to, const void *from, size_t bytes) {
  return self->owner->device->copy(self->owner->device, to, from, bytes, self->base.stream);
}

static halay_status pinned_broadcast(gpu_link *base, const span *spans, size_t count, int root) {
  const pinned_link *self = (pinned_link *)base;
  bool is_root = self->rank == (size_t)root;
  for (const span *one = spans; one < spans + count && self->ranks > 1; one++)
    for (size_t at = 0; at < one->bytes; at += BUFFER_BYTES) {
      size_t piece = min_size(BUFFER_BYTES, one->bytes - at);
      if (is_root) TRY(copy(self, self->incoming, (char *)one->memory + at, piece));
      TRY(link_finish(self->owner, base));
      TRY(set_broadcast(self->set, self->incoming, piece, root));
      if (!is_root) TRY(copy(self, (char *)one->memory + at, self->incoming, piece));
    }
  return HALAY_OK;
}

static halay_status pinned_exchange(gpu_link *base, const parcel *parcels) {
  pinned_link *self = (pinned_link *)base;
  parcel *pinned = self->parcels + self->ranks;
  size_t room = BUFFER_BYTES / max_size(self->ranks, 1);
  for (size_t at = 0, longest = self->ranks - 1; at < longest; at += room) {
    for (size_t peer = 0; peer < self->ranks; peer++) {
      if (peer == self->rank) continue;
      parcel piece = parcel_piece(parcels[peer], at, room);
      pinned[peer] = (parcel){self->outgoing + peer * room, piece.from_bytes,
                              self->incoming + peer * room, piece.to_bytes};
      longest = max_size(longest, max_size(parcels[peer].from_bytes, parcels[peer].to_bytes));
      TRY(copy(self, self->outgoing + peer * room, piece.from, piece.from_bytes));
    }
    TRY(link_finish(self->owner, base));
    TRY(set_exchange(self->set, pinned));
    for (size_t peer = 0; peer < self->ranks; peer++)
      TRY(copy(self, parcel_piece(parcels[peer], at, room).to, pinned[peer].to,
               pinned[peer].to_bytes));
  }
  return HALAY_OK;
}

static halay_status pinned_allgather(gpu_link *base, const span *spans, size_t count) {
  pinned_link *self = (pinned_link *)base;
  for (const span *one = spans; one < spans + count; one++) {
    char *parts = one->memory;
    size_t each = one->bytes / self->ranks;
    for (size_t peer = 0; peer < self->ranks; peer++)
      self->parcels[peer] = (parcel){parts + self->rank * each, each, parts + peer * each, each};
    TRY(pinned_exchange(base, self->parcels));
  }
  return HALAY_OK;
}

static void pinned_destroy(gpu_link *base) {
  pinned_link *self = (pinned_link *)base;
  const gpu_device *card = self->owner->device;
  card->release_pinned(card, self->outgoing);
  card->release_pinned(card, self->incoming);
  card->destroy_stream(card, base->stream);
  free(self);
}

static halay_status create_locally(gpu *owner, process_set *set, gpu_link **link) {
  pinned_link *made =
      calloc(1, sizeof *made + 2 * (size_t)set_layout_of(set)->size * sizeof(parcel));
  if (!made) return OUT_OF_MEMORY("the link between GPUs");
  *made = (pinned_link){.base = {.kind = TRANSPORT_MESSAGES,
                                 .broadcast = pinned_broadcast,
                                 .allgather = pinned_allgather,
                                 .exchange = pinned_exchange,
                                 .destroy = pinned_destroy},
                        .owner = owner,
                        .set = set,
                        .rank = (size_t)set_layout_of(set)->rank,
                        .ranks = (size_t)set_layout_of(set)->size};
  *link = &made->base;
  const gpu_device *card = owner->device;
  TRY(card->create_stream(card, &made->base.stream));
  TRY(card->create_event(card, &made->base.marker));
  TRY(card->allocate_pinned(card, BUFFER_BYTES, (void **)&made->outgoing));
  return card->allocate_pinned(card, BUFFER_BYTES, (void **)&made->incoming);
}

halay_status pinned_link_create(gpu *owner, process_set *set, gpu_link **link) {
  return agree_on_outcome(set, create_locally(owner, set, link));
}
