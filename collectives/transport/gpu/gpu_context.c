#include "collectives/transport/gpu/gpu_context.h"

#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/transport.h"
#include "core/containers/hash.h"
#include "core/util.h"

#include <stdlib.h>
#include <string.h>

#define SLOT_BYTES (1 * MIB)

/* Named collectives go through their scratch in pieces of `fusion_bytes`, within these bounds. */
#define MIN_SCRATCH_BYTES (16 * MIB)
#define MAX_SCRATCH_BYTES (256 * MIB)

/* All of this is allocated now, because later a framework's cache may hold all the GPU's memory. */
static halay_status equip(gpu *self) {
  const gpu_device *card = self->device;
  TRY(cuda_backend_create(card, &self->kernels));
  TRY(watchdog_create(card, self->set, self->settings, &self->watchdog));
  TRY(card->create_event(card, &self->marker));
  for (int slot = 0; slot < RING_SLOTS; slot++)
    TRY(card->create_event(card, &self->slot_done[slot]));
  TRY(card->allocate_pinned(card, RING_SLOTS * SLOT_BYTES, (void **)&self->ring));
  TRY(card->allocate_scratch(card, sizeof(uint32_t), "a flag", &self->non_finite_flag));
  self->scratch_bytes =
      min_size(max_size(self->settings->fusion_bytes, MIN_SCRATCH_BYTES), MAX_SCRATCH_BYTES);
  TRY(card->allocate_scratch(card, self->scratch_bytes, "named collectives",
                             (void **)&self->packed));
  return card->allocate_scratch(card, self->scratch_bytes, "named collectives",
                                (void **)&self->inbox);
}

halay_status gpu_create(process_set *set, const settings *chosen, int index, gpu **result) {
  gpu_device *card = NULL;
  TRY(gpu_device_open(index, set_layout_of(set)->local_rank, &card));
  gpu *made = malloc(sizeof *made);
  if (!made) {
    card->destroy(card);
    return OUT_OF_MEMORY("a GPU's handle");
  }
  *made = (gpu){.device = card, .set = set, .settings = chosen};
  halay_status status = equip(made);
  if (status == HALAY_OK)
    *result = made;
  else
    gpu_destroy(made);
  /* Nothing has broken the set, so a fault this early only means that the GPU cannot be used. */
  return status == HALAY_ERROR_DEVICE ? HALAY_ERROR_UNSUPPORTED : status;
}

static void break_set_with_fault(void *set) { set_break_all(set, HALAY_ERROR_DEVICE); }
static halay_status check_links(void *watcher) { return watchdog_check(watcher); }
static void abort_links(void *watcher, halay_status fault) { watchdog_abort(watcher, fault); }

void gpu_attach(gpu *self) {
  self->device->on_fault = break_set_with_fault;
  self->device->listener = self->set;
  self->companion = (set_companion){check_links, abort_links, self->watchdog};
  set_attach(self->set, &self->companion);
}

halay_status gpu_open_link(gpu *self, process_set *set, gpu_link **link) {
  if (self->settings->transport == TRANSPORT_SHARED_MEMORY)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the shared-memory transport is the CPU's; on GPUs use auto, nccl or messages");
  gpu_link *made = NULL;
  halay_status status = gpu_link_choose(self, set, &made);
  if (status == HALAY_OK) *link = made;
  if (status != HALAY_OK && !set_is_broken(set)) gpu_close_link(self, made);
  return status;
}

void gpu_close_link(gpu *self, gpu_link *link) {
  if (!link) return;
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

halay_status gpu_connect(gpu *self) {
  /* A lone rank's step uses a link only if one is named, which lets one GPU test it. */
  bool is_alone = set_layout_of(self->set)->size == 1;
  if (self->link || (is_alone && self->settings->transport == TRANSPORT_AUTO)) return HALAY_OK;
  TRY(gpu_open_link(self, self->set, &self->link));
  return gpu_turn_to(self, self->link);
}

void gpu_destroy(gpu *self) {
  if (!self) return;
  gpu_device *card = self->device;
  gpu_close_link(self, self->link);
  set_attach(self->set, NULL);
  watchdog_destroy(self->watchdog);
  if (self->kernels) self->kernels->destroy(self->kernels);
  card->base.release(&card->base, self->non_finite_flag, sizeof(uint32_t));
  card->base.release(&card->base, self->packed, self->scratch_bytes);
  card->base.release(&card->base, self->inbox, self->scratch_bytes);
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
