/* The host transport for several hosts. It uses shared memory inside each host, so that a byte
 * crosses the network only once for each host.
 *
 * A shard's owner has a proxy rank on every other host. The proxy sums its host's copies of the
 * shard and sends that partial sum to the owner. Later it receives the result and copies it to the
 * other ranks of its host. The owner does the same for its own host. Between open and close, a
 * shard's bytes on a host therefore have one user, and the counters of shared_memory.h order the
 * accesses. */
#pragma once

#include "collectives/transport/host/transport.h"

/* Collective. */
halay_status hierarchical_transport_create(communicator *comm, host_transport **result);
