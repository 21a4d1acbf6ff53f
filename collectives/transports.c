#include "collectives/transports.h"

halay_status transports_init(transports *self, process_set *set, const settings *chosen) {
  const set_layout *layout = set_layout_of(set);
  *self = (transports){.set = set,
                       .settings = chosen,
                       .prefers_shared_memory = chosen->transport != TRANSPORT_MESSAGES &&
                                                layout->host_count == 1 && layout->size > 1};

  if (chosen->transport == TRANSPORT_SHARED_MEMORY && layout->host_count > 1)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the shared-memory transport needs all ranks on one host, but they are on %d",
                layout->host_count);
  return message_transport_create(set, &self->messages);
}

static void destroy_one(transport *one) {
  if (!one) return;
  one->release(one, &one->staging);
  one->destroy(one);
}

void transports_destroy(transports *self) {
  destroy_one(self->shared_memory);
  destroy_one(self->messages);
}

static halay_status place_in(transport *one, size_t bytes, region *memory, bool stages,
                             transport **chosen) {
  if (stages && !one->staging.memory)
    TRY(one->allocate(one, TRANSFER_SLOTS * one->staging_bytes, &one->staging));
  if (memory) TRY(one->allocate(one, bytes, memory));
  *chosen = one;
  return HALAY_OK;
}

halay_status transports_place(transports *self, size_t bytes, region *memory, bool stages,
                              transport **chosen) {
  if (self->prefers_shared_memory) {
    halay_status status = HALAY_OK;
    if (!self->shared_memory)
      status = shared_memory_transport_create(self->set, &self->shared_memory);
    if (status == HALAY_OK) status = place_in(self->shared_memory, bytes, memory, stages, chosen);
    if (status != HALAY_ERROR_RESOURCE || self->settings->transport == TRANSPORT_SHARED_MEMORY)
      return status;
    self->prefers_shared_memory = false;
    if (set_layout_of(self->set)->rank == 0)
      log_write(&self->settings->log, HALAY_LOG_WARNING,
                "%s; using MPI messages, which are slower than shared memory (in Docker, raise "
                "--shm-size)",
                halay_last_error());
  }
  return place_in(self->messages, bytes, memory, stages, chosen);
}

const char *transports_name(const transports *self) {
  if (set_layout_of(self->set)->size == 1) return "none";
  return transport_names[self->prefers_shared_memory ? TRANSPORT_SHARED_MEMORY
                                                     : TRANSPORT_MESSAGES];
}

static size_t staging_bytes(const transport *one) {
  return one ? one->staging.bytes + one->inbox_bytes : 0;
}

size_t transports_staging_bytes(const transports *self) {
  return staging_bytes(self->shared_memory) + staging_bytes(self->messages);
}
