/* The host transport over MPI messages, for ranks anywhere. Each owner receives the other ranks'
 * copies of its shard, and sends its result back to them. While a kernel works on one bucket, the
 * buckets before and after it are in flight. */
#pragma once

#include "collectives/transport/host/transport.h"

/* Local. */
halay_status message_transport_create(communicator *comm, host_transport **result);
/* The best size for a bucket that travels in messages. */
size_t message_bucket_bytes(const comm_topology *topology);

/* ---- The hierarchical transport uses the remaining functions too. */

/* Allocates a transport's request_lists, for free(). Returns NULL if memory is short. */
mpi_request *message_requests_create(const communicator *comm);
/* As requests_post and requests_test, on the transfer's own requests. */
halay_status message_post(const host_transport *self, const transfer *one, int peer, int tag,
                          sendrecv what);
halay_status message_test(host_transport *self, transfer *one, int *pending);
/* Allocates a new receive buffer, for shards of up to `capacity` bytes. */
halay_status message_replace_buffer(host_transport *self, size_t capacity, size_t total_bytes,
                                    const char *what);
void message_destroy(host_transport *self);
