/* A process set's host transports, and the choice between them. */
#pragma once

#include "collectives/transport/host/transport.h"

typedef struct transports {
  communicator *comm;
  host_transport *messages;
  host_transport *shared_memory; /* hierarchical on several hosts; made on first use */
  _Atomic bool prefers_shared_memory;
} transports;

halay_status transports_init(transports *self, communicator *comm);
/* Collective. */
void transports_destroy(transports *self);

typedef struct placement {
  size_t bytes;
  region *memory; /* may be NULL */
  bool stages;
  bool needs_fixed_order; /* the order of the sum must not depend on which ranks share a host */
} placement;

/* Collective. Picks a transport, and allocates the memory and the staging from it. The first time
 * that shared memory runs short, this warns and uses messages from then on. */
halay_status transports_place(transports *self, placement wanted, host_transport **chosen);

const char *transports_name(const transports *self);
size_t transports_staging_bytes(const transports *self);
