#include "runtime/local_comm.h"

#include "collectives/comm/call_check.h"
#include "collectives/comm/setup.h"
#include "collectives/transport/gpu/connect.h"

static halay_status open_transports(local_comm *self, gpu_context *gpu) {
  TRY(share_status(self->comm, self->transports.messages
                                   ? HALAY_OK
                                   : transports_init(&self->transports, self->comm)));
  if (!gpu || self->gpu_transport || self->comm->topology.size == 1) return HALAY_OK;
  return gpu_open_transport(gpu, self->comm, &self->gpu_transport);
}

halay_status local_comm_connect(local_comm *self, communicator *global, gpu_context *gpu) {
  if (!self->comm) TRY(comm_create_for_host(global, &self->comm));
  return share_status(global, open_transports(self, gpu));
}

void local_comm_free(local_comm *self, gpu_context *gpu) {
  gpu_close_transport(gpu, self->gpu_transport);
  transports_destroy(&self->transports);
  if (self->comm) comm_destroy(self->comm);
}
