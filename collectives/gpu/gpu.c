#include "collectives/gpu/gpu.h"

#include "collectives/gpu/link.h"
#include "core/hash.h"
#include "core/util.h"

#include <stdlib.h>
#include <string.h>

#define SLOT_BYTES (1 * MIB)

static halay_status equip(gpu *self) {
  const gpu_device *card = self->device;
  TRY(card->create_event(card, &self->marker));
  for (int slot = 0; slot < RING_SLOTS; slot++)
    TRY(card->create_event(card, &self->slot_done[slot]));
  return card->allocate_pinned(card, RING_SLOTS * SLOT_BYTES, (void **)&self->ring);
}

halay_status gpu_create(process_set *set, int index, gpu **result) {
  gpu_device *card = NULL;
  TRY(gpu_device_open(index, set_layout_of(set)->local_rank, &card));
  gpu *made = malloc(sizeof *made);
  if (!made) {
    card->destroy(card);
    return OUT_OF_MEMORY("a GPU's handle");
  }
  *made = (gpu){.device = card, .set = set};
  if (equip(made) != HALAY_OK) {
    gpu_destroy(made);
    return HALAY_ERROR_UNSUPPORTED;
  }
  *result = made;
  return HALAY_OK;
}

static void break_set_with_fault(void *set) { set_break_all(set, HALAY_ERROR_DEVICE); }

static halay_status check_link(void *argument) {
  gpu_link *link = ((gpu *)argument)->link;
  return link && link->check ? link->check(link) : HALAY_OK;
}

static void stop_link(void *argument) {
  gpu_link *link = ((gpu *)argument)->link;
  if (link && link->stop) link->stop(link);
}

halay_status gpu_join(gpu *self, const settings *chosen) {
  self->device->on_fault = break_set_with_fault;
  self->device->listener = self->set;
  set_attach(self->set, (set_companion){check_link, stop_link, self});
  return gpu_link_choose(self, chosen);
}

void gpu_destroy(gpu *self) {
  if (!self) return;
  gpu_device *card = self->device;
  if (self->link) self->link->destroy(self->link);
  set_attach(self->set, (set_companion){0});
  card->release_pinned(card, self->ring);
  for (int slot = 0; slot < RING_SLOTS; slot++) card->destroy_event(card, self->slot_done[slot]);
  card->destroy_event(card, self->marker);
  card->destroy(card);
  free(self);
}

halay_status gpu_order(gpu *self, stream_handle later, stream_handle earlier) {
  if (later == earlier) return HALAY_OK;
  TRY(self->device->record(self->device, self->marker, earlier));
  return self->device->wait(self->device, later, self->marker);
}

static halay_status await(gpu *self, event_handle event) {
  for (wait_clock clock = {0};;) {
    bool is_done = false;
    TRY(self->device->query(self->device, event, &is_done));
    /* Work also ends when it is aborted. */
    if (is_done) return set_check(self->set);
    TRY(set_idle(self->set, &clock, OWN_GPU));
  }
}

halay_status gpu_finish(gpu *self, stream_handle stream) {
  TRY(self->device->record(self->device, self->marker, stream));
  return await(self, self->marker);
}

halay_status gpu_drain(gpu *self) {
  if (self->link) TRY(gpu_finish(self, self->link->stream));
  return self->device->synchronize(self->device);
}

static halay_status take_slot(gpu *self, char **memory, event_handle *done) {
  size_t slot = self->slots_used++ % RING_SLOTS;
  *memory = self->ring + slot * SLOT_BYTES;
  *done = self->slot_done[slot];
  return await(self, *done);
}

halay_status gpu_upload(gpu *self, void *to, const void *host, size_t bytes, stream_handle stream) {
  for (size_t at = 0; at < bytes; at += SLOT_BYTES) {
    size_t piece = min_size(SLOT_BYTES, bytes - at);
    char *pinned = NULL;
    event_handle done = NULL;
    TRY(take_slot(self, &pinned, &done));
    memcpy(pinned, (const char *)host + at, piece);
    TRY(self->device->copy(self->device, (char *)to + at, pinned, piece, stream));
    TRY(self->device->record(self->device, done, stream));
  }
  return HALAY_OK;
}

/* `bytes` fit in a slot, and stay at `pinned` until the next copy. */
static halay_status fetch(gpu *self, const char *from, size_t bytes, stream_handle stream,
                          char **pinned) {
  event_handle done = NULL;
  TRY(take_slot(self, pinned, &done));
  TRY(self->device->copy(self->device, *pinned, from, bytes, stream));
  TRY(self->device->record(self->device, done, stream));
  return await(self, done);
}

halay_status gpu_download(gpu *self, void *host, const void *from, size_t bytes,
                          stream_handle stream) {
  for (size_t at = 0; at < bytes; at += SLOT_BYTES) {
    size_t piece = min_size(SLOT_BYTES, bytes - at);
    char *pinned = NULL;
    TRY(fetch(self, (const char *)from + at, piece, stream, &pinned));
    memcpy((char *)host + at, pinned, piece);
  }
  return HALAY_OK;
}

uint64_t gpu_hash(gpu *self, const void *memory, size_t bytes, stream_handle stream) {
  uint64_t hash = 0;
  for (size_t at = 0; at < bytes; at += SLOT_BYTES) {
    size_t piece = min_size(SLOT_BYTES, bytes - at);
    char *pinned = NULL;
    if (fetch(self, (const char *)memory + at, piece, stream, &pinned) != HALAY_OK) break;
    hash = hash_bytes(pinned, piece, hash);
  }
  return hash;
}
