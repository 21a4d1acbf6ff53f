/* GPU memory over MPI: a piece at a time goes out to pinned memory, across, and back in.
 *
 * Each piece waits for the stream before MPI runs. That brings its own data out, and also sees the
 * previous piece in, so one pair of buffers is enough. */
#include "collectives/agreement.h"
#include "collectives/gpu/link.h"
#include "core/util.h"

#include <stdlib.h>

#define BUFFER_BYTES (8 * MIB)

typedef struct pinned_link {
  gpu_link base;
  gpu *owner;
  size_t rank, ranks;
  char *outgoing, *incoming;
} pinned_link;

static halay_status copy(const pinned_link *self, void *to, const void *from, size_t bytes) {
  return self->owner->device->copy(self->owner->device, to, from, bytes, self->base.stream);
}

/* Between buffers whose parts lie `to_stride` and `from_stride` apart. */
static halay_status copy_peers_parts(const pinned_link *self, char *to, size_t to_stride,
                                     const char *from, size_t from_stride, size_t piece) {
  for (size_t peer = 0; peer < self->ranks; peer++)
    if (peer != self->rank)
      TRY(copy(self, to + peer * to_stride, from + peer * from_stride, piece));
  return HALAY_OK;
}

static halay_status pinned_broadcast(gpu_link *base, void *memory, size_t bytes, int root) {
  const pinned_link *self = (pinned_link *)base;
  bool is_root = self->rank == (size_t)root;
  for (size_t at = 0; at < bytes; at += BUFFER_BYTES) {
    size_t piece = min_size(BUFFER_BYTES, bytes - at);
    if (is_root) TRY(copy(self, self->incoming, (char *)memory + at, piece));
    TRY(gpu_finish(self->owner, base->stream));
    TRY(set_broadcast(self->owner->set, self->incoming, piece, root));
    if (!is_root) TRY(copy(self, (char *)memory + at, self->incoming, piece));
  }
  return HALAY_OK;
}

static halay_status pinned_allgather(gpu_link *base, void *parts, size_t bytes_each) {
  const pinned_link *self = (pinned_link *)base;
  for (size_t at = 0; at < bytes_each; at += BUFFER_BYTES / self->ranks) {
    size_t piece = min_size(BUFFER_BYTES / self->ranks, bytes_each - at);
    char *start = (char *)parts + at;
    TRY(copy(self, self->incoming + self->rank * piece, start + self->rank * bytes_each, piece));
    TRY(gpu_finish(self->owner, base->stream));
    TRY(set_allgather(self->owner->set, self->incoming, piece));
    TRY(copy_peers_parts(self, start, bytes_each, self->incoming, piece, piece));
  }
  return HALAY_OK;
}

static halay_status pinned_alltoall(gpu_link *base, const void *from, void *to, size_t bytes_each) {
  const pinned_link *self = (pinned_link *)base;
  for (size_t at = 0; at < bytes_each; at += BUFFER_BYTES / self->ranks) {
    size_t piece = min_size(BUFFER_BYTES / self->ranks, bytes_each - at);
    TRY(copy_peers_parts(self, self->outgoing, piece, (const char *)from + at, bytes_each, piece));
    TRY(gpu_finish(self->owner, base->stream));
    TRY(set_alltoall(self->owner->set, self->outgoing, self->incoming, piece));
    TRY(copy_peers_parts(self, (char *)to + at, bytes_each, self->incoming, piece, piece));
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

static halay_status create_locally(gpu *owner) {
  pinned_link *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the link between GPUs");
  *made = (pinned_link){.base = {.kind = TRANSPORT_MESSAGES,
                                 .broadcast = pinned_broadcast,
                                 .allgather = pinned_allgather,
                                 .alltoall = pinned_alltoall,
                                 .destroy = pinned_destroy},
                        .owner = owner,
                        .rank = (size_t)set_layout_of(owner->set)->rank,
                        .ranks = (size_t)set_layout_of(owner->set)->size};
  owner->link = &made->base;
  const gpu_device *card = owner->device;
  TRY(card->create_stream(card, &made->base.stream));
  TRY(card->allocate_pinned(card, BUFFER_BYTES, (void **)&made->outgoing));
  return card->allocate_pinned(card, BUFFER_BYTES, (void **)&made->incoming);
}

halay_status pinned_link_create(gpu *owner) {
  return agree_on_outcome(owner->set, create_locally(owner));
}
