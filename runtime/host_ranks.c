#include "runtime/host_ranks.h"

#include "collectives/comm/call_check.h"
#include "collectives/comm/setup.h"
#include "collectives/transport/gpu/connect.h"

static halay_status open_transports(host_ranks *self, gpu_context *gpu) {
  TRY(share_status(self->comm, self->transports.messages
                                   ? HALAY_OK
                                   : transports_init(&self->transports, self->comm)));
  if (!gpu || self->gpu_transport || self->comm->topology.size == 1) return HALAY_OK;
  return gpu_open_transport(gpu, self->comm, &self->gpu_transport);
}

halay_status host_ranks_connect(host_ranks *self, communicator *global, gpu_context *gpu) {
  if (!self->comm) TRY(comm_create_for_host(global, &self->comm));
  return share_status(global, open_transports(self, gpu));
}

void host_ranks_free(host_ranks *self, gpu_context *gpu) {
  gpu_close_transport(gpu, self->gpu_transport);
  transports_destroy(&self->transports);
  if (self->comm) comm_destroy(self->comm);
}
