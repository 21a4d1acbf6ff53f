#include "collectives/ops/executor.h"

#include "collectives/comm/call_check.h"
#include "core/util.h"
#include "kernels/cpu/elements.h"

#include <stdlib.h>

/* Small enough to stay in a processor's cache. */
#define HOST_SCRATCH_BYTES (1 * MIB)
#define MIN_SCRATCH_BYTES_A_RANK (4 * KIB)

halay_status fabrics_init(fabrics *self, process_set *set, const settings *chosen) {
  const set_layout *layout = set_layout_of(set);
  fabric common = {.set = set, .rank = layout->rank, .ranks = layout->size};
  *self = (fabrics){.on_host = common, .on_gpu = common};
  return transports_init(&self->transports, set, chosen);
}

static void free_room(fabric *self) {
  if (!self->gpu) host_device.release(&host_device, self->inbox, self->scratch_bytes);
  free(self->parcels);
  free(self->pointers.sources);
  free(self->cuts);
  *self = (fabric){.set = self->set,
                   .rank = self->rank,
                   .ranks = self->ranks,
                   .gpu = self->gpu,
                   .link = self->link};
}

void fabrics_free(fabrics *self) {
  gpu *card = self->on_gpu.gpu;
  gpu_link *link = self->on_gpu.link;
  if (link && link != card->link && link_finish(card, link) == HALAY_OK) gpu_close_link(card, link);
  free_room(&self->on_gpu);
  free_room(&self->on_host);
  transports_destroy(&self->transports);
}

static halay_status make_room(fabric *self) {
  size_t entries = (size_t)self->ranks + 1;
  self->parcels = calloc(entries, sizeof *self->parcels);
  self->cuts = calloc(TRANSFER_SLOTS * entries, sizeof *self->cuts);
  void **lists = calloc(4 * entries, sizeof(void *));
  self->pointers.sources = (const void **)lists;
  if (!self->parcels || !self->cuts || !lists) return OUT_OF_MEMORY("named collectives");
  self->pointers.destinations = lists + entries;
  self->shifted = (shard_pointers){.sources = (const void **)lists + 2 * entries,
                                   .destinations = lists + 3 * entries};
  if (self->gpu) {
    self->packed = self->gpu->packed;
    self->inbox = self->gpu->inbox;
    self->scratch_bytes = self->gpu->scratch_bytes;
    return HALAY_OK;
  }
  self->scratch_bytes = max_size(HOST_SCRATCH_BYTES, entries * MIN_SCRATCH_BYTES_A_RANK);
  TRY(host_device.allocate(&host_device, self->scratch_bytes, "named collectives",
                           (void **)&self->inbox));
  if (!self->carrier->reserve) return HALAY_OK;
  const double *shares = set_layout_of(self->set)->shares + self->rank;
  /* Each end of a shard is rounded to a cache line, of elements that may grow eightfold. */
  size_t own_bytes = (size_t)((double)self->carrier->staging_bytes * (shares[1] - shares[0]));
  return self->carrier->reserve(self->carrier,
                                round_up(own_bytes, DEVICE_ALIGNMENT) + 16 * DEVICE_ALIGNMENT);
}

static halay_status connect_fabric(fabrics *self, fabric *one) {
  if (one == &self->on_host)
    return transports_place(&self->transports, (placement){.stages = true}, &one->carrier);
  if (!one->link && one->set == one->gpu->set) {
    TRY(gpu_connect(one->gpu));
    one->link = one->gpu->link;
  }
  if (!one->link) TRY(gpu_open_link(one->gpu, one->set, &one->link));
  one->stream = one->link->stream;
  return HALAY_OK;
}

halay_status fabrics_get(fabrics *self, gpu *card, fabric **result) {
  fabric *one = *result = card ? &self->on_gpu : &self->on_host;
  one->gpu = card;
  if (!one->is_ready) {
    TRY(connect_fabric(self, one));
    halay_status status = agree_on_outcome(one->set, make_room(one));
    if (status != HALAY_OK && !set_is_broken(one->set)) free_room(one);
    TRY(status);
    one->is_ready = true;
  }
  return card ? gpu_turn_to(card, one->link) : HALAY_OK;
}

halay_status fabric_convert(fabric *self, const formula *how, const segment *segments,
                            size_t count) {
  if (self->link)
    return self->gpu->kernels->convert(self->gpu->kernels, how, segments, count, self->stream);
  cpu_convert(how, segments, count);
  return HALAY_OK;
}

halay_status fabric_copy(fabric *self, void *to, const void *from, size_t bytes) {
  formula copy = plain_copy(HALAY_U8);
  return fabric_convert(self, &copy, &(segment){from, to, bytes}, 1);
}

halay_status fabric_reduce(fabric *self, const formula *how, stack sources, void *to) {
  if (self->link)
    return self->gpu->kernels->reduce(self->gpu->kernels, how, sources, to, self->stream);
  for (int i = 0; i < sources.count; i++)
    self->pointers.sources[i] = sources.first + (size_t)i * sources.stride;
  cpu_reduce(how, &(reduce_job){self->pointers.sources, &to, sources.count, 1, sources.length});
  return HALAY_OK;
}

halay_status fabric_exchange(fabric *self) {
  const parcel *own = &self->parcels[self->rank];
  TRY(fabric_copy(self, own->to, own->from, own->to_bytes));
  return self->link ? self->link->exchange(self->link, self->parcels)
                    : set_exchange(self->set, self->parcels);
}

halay_status fabric_broadcast(fabric *self, void *memory, size_t bytes, int root) {
  if (self->link) return self->link->broadcast(self->link, &(span){memory, bytes}, 1, root);
  return set_broadcast(self->set, memory, bytes, root);
}
