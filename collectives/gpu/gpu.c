#include "collectives/gpu/gpu.h"

#include "collectives/agreement.h"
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
  *made = (gpu){.device = card, .set = set, .links_lock = PTHREAD_MUTEX_INITIALIZER};
  if (equip(made) != HALAY_OK) {
    gpu_destroy(made);
    return HALAY_ERROR_UNSUPPORTED;
  }
  *result = made;
  return HALAY_OK;
}

static void break_set_with_fault(void *set) { set_break_all(set, HALAY_ERROR_DEVICE); }

/* Whoever holds the lock may be waiting to abort the call that this comes from. */
static halay_status check_links(void *argument) {
  gpu *self = argument;
  halay_status status = HALAY_OK;
  if (pthread_mutex_trylock(&self->links_lock) != 0) return status;
  for (size_t i = 0; i < self->links.count && status == HALAY_OK; i++) {
    gpu_link *link = self->links.items[i];
    if (link->check) status = link->check(link);
  }
  pthread_mutex_unlock(&self->links_lock);
  return status;
}

static void stop_links(void *argument) {
  gpu *self = argument;
  pthread_mutex_lock(&self->links_lock);
  for (size_t i = 0; i < self->links.count; i++) {
    gpu_link *link = self->links.items[i];
    if (link->stop) link->stop(link);
  }
  pthread_mutex_unlock(&self->links_lock);
}

static halay_status enlist(gpu *self, gpu_link *link) {
  TRY(self->device->create_event(self->device, &link->marker));
  pthread_mutex_lock(&self->links_lock);
  halay_status status = list_append(&self->links, link);
  pthread_mutex_unlock(&self->links_lock);
  return status;
}

halay_status gpu_open_link(gpu *self, process_set *set, const settings *chosen, gpu_link **link) {
  *link = NULL;
  halay_status status = gpu_link_choose(self, set, chosen, link);
  if (status == HALAY_OK) status = agree_on_outcome(set, enlist(self, *link));
  if (status == HALAY_OK) return status;
  if (!set_is_broken(set)) gpu_close_link(self, *link);
  *link = NULL;
  return status;
}

void gpu_close_link(gpu *self, gpu_link *link) {
  if (!link) return;
  pthread_mutex_lock(&self->links_lock);
  list_remove(&self->links, link);
  pthread_mutex_unlock(&self->links_lock);
  if (self->latest_link == link) self->latest_link = NULL;
  self->device->destroy_event(self->device, link->marker);
  link->destroy(link);
}

halay_status gpu_turn_to(gpu *self, gpu_link *link) {
  gpu_link *latest = self->latest_link;
  if (!link || link == latest) return HALAY_OK;
  self->latest_link = link;
  if (!latest) return HALAY_OK;
  TRY(self->device->record(self->device, latest->marker, latest->stream));
  return self->device->wait(self->device, link->stream, latest->marker);
}

halay_status link_finish(gpu *owner, gpu_link *link) {
  TRY(owner->device->record(owner->device, link->marker, link->stream));
  return gpu_await(owner, link->marker);
}

halay_status gpu_join(gpu *self, const settings *chosen) {
  self->device->on_fault = break_set_with_fault;
  self->device->listener = self->set;
  set_attach(self->set, (set_companion){check_links, stop_links, self});
  if (chosen->transport == TRANSPORT_SHARED_MEMORY)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the shared-memory transport is the CPU's; on GPUs use auto, nccl or messages");
  /* A lone rank's step uses a link only if one is named, which lets one GPU test it. */
  if (set_layout_of(self->set)->size == 1 && chosen->transport == TRANSPORT_AUTO) return HALAY_OK;
  return gpu_open_link(self, self->set, chosen, &self->link);
}

void gpu_destroy(gpu *self) {
  if (!self) return;
  gpu_device *card = self->device;
  gpu_close_link(self, self->link);
  list_clear(&self->links, NULL);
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

halay_status gpu_await(gpu *self, event_handle event) {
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
  return gpu_await(self, self->marker);
}

halay_status gpu_drain(gpu *self) {
  if (self->latest_link) TRY(link_finish(self, self->latest_link));
  return self->device->synchronize(self->device);
}

static halay_status take_slot(gpu *self, char **memory, event_handle *done) {
  size_t slot = self->slots_used++ % RING_SLOTS;
  *memory = self->ring + slot * SLOT_BYTES;
  *done = self->slot_done[slot];
  return gpu_await(self, *done);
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
  return gpu_await(self, done);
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
