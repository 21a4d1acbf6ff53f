#include "collectives/transport/host/transports.h"

#include "collectives/transport/host/hierarchical.h"
#include "collectives/transport/host/messages.h"
#include "collectives/transport/host/shared_memory.h"

halay_status transports_init(transports *self, communicator *comm) {
  const comm_topology *topology = &comm->topology;
  transport_choice choice = comm->settings->transport;
  *self = (transports){.comm = comm,
                       .prefers_shared_memory =
                           choice != TRANSPORT_MESSAGES && topology->size > topology->host_count};

  if (choice == TRANSPORT_SHARED_MEMORY && topology->host_count > 1)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "the shared-memory transport needs all ranks on one host, but they are on %d",
                topology->host_count);
  return message_transport_create(comm, &self->messages);
}

static void destroy_one(host_transport *one) {
  if (!one) return;
  one->release(one, &one->staging);
  one->destroy(one);
}

void transports_destroy(transports *self) {
  destroy_one(self->shared_memory);
  destroy_one(self->messages);
}

static halay_status place_in(host_transport *one, placement wanted, host_transport **chosen) {
  if (wanted.stages && !one->staging.memory)
    TRY(one->allocate(one, MAX_IN_FLIGHT * one->staging_bytes, &one->staging));
  if (wanted.memory) TRY(one->allocate(one, wanted.bytes, wanted.memory));
  *chosen = one;
  return HALAY_OK;
}

halay_status transports_place(transports *self, placement wanted, host_transport **chosen) {
  communicator *comm = self->comm;
  bool is_one_host = comm->topology.host_count == 1;
  if (self->prefers_shared_memory && (is_one_host || !wanted.needs_fixed_order)) {
    halay_status status = HALAY_OK;
    if (!self->shared_memory)
      status = (is_one_host ? shared_memory_transport_create
                            : hierarchical_transport_create)(comm, &self->shared_memory);
    if (status == HALAY_OK) status = place_in(self->shared_memory, wanted, chosen);
    if (status != HALAY_ERROR_RESOURCE || comm->settings->transport == TRANSPORT_SHARED_MEMORY)
      return status;
    self->prefers_shared_memory = false;
    if (comm->topology.rank == 0)
      log_write(&comm->settings->log, HALAY_LOG_WARNING,
                "%s; using MPI messages, which are slower than shared memory (in Docker, raise "
                "--shm-size)",
                halay_last_error());
  }
  return place_in(self->messages, wanted, chosen);
}

const char *transports_name(const transports *self) {
  if (self->comm->topology.size == 1) return "none";
  if (self->prefers_shared_memory && self->comm->topology.host_count > 1)
    return "shared-memory+messages";
  return transport_names[self->prefers_shared_memory ? TRANSPORT_SHARED_MEMORY
                                                     : TRANSPORT_MESSAGES];
}

static size_t staging_bytes(const host_transport *one) {
  return one ? one->staging.bytes + one->receive_buffer_bytes : 0;
}

size_t transports_staging_bytes(const transports *self) {
  return staging_bytes(self->shared_memory) + staging_bytes(self->messages);
}
