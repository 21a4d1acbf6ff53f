/* The host transport over MPI messages, for ranks anywhere. Each owner receives the other ranks'
 * copies of its shard, and sends its result back to them. While a kernel works on one bucket, the
 * buckets before and after it are in flight. */
#pragma once

#include "collectives/transport/host/transport.h"

/* Local. */
halay_status message_transport_create(communicator *comm, host_transport **result);
/* The best size for a bucket that travels in messages. */
size_t message_bucket_bytes(const comm_topology *topology);

/* The hierarchical transport uses these three too. */
static inline mpi_request *requests_of(const host_transport *self, const transfer *one) {
  return nth_request_list(self->comm, self->request_lists, one->buffer_index);
}
/* Allocates a new receive buffer, for shards of up to `capacity` bytes. */
halay_status message_replace_buffer(host_transport *self, size_t capacity, size_t total_bytes,
                                    const char *what);
void message_destroy(host_transport *self);
