/* Moves host memory between a communicator's ranks. Every wait has a deadline (waiting.h), and an
 * error from MPI breaks the communicator. */
#pragma once

#include "collectives/comm/waiting.h"

/* Takes the result of a call of mpi/wrappers.h. A failure breaks the communicator on all ranks. */
static inline halay_status comm_check_mpi(communicator *comm, halay_status status) {
  return status == HALAY_OK ? status
                            : comm_break_all(comm, prefix_error(this_thread()->call, status));
}
#define TRY_MPI(comm, call) TRY(comm_check_mpi(comm, call))

/* Waits for the request of a collective, which involves every rank. */
halay_status comm_await_request(communicator *comm, mpi_request *request);

/* ---- Request lists, which do not block. A list has one receive and one send request for each
 * rank. */

/* Allocates `count` request lists end to end, for free(). Returns NULL if memory is short. */
mpi_request *requests_create(const communicator *comm, size_t count);
static inline mpi_request *nth_request_list(const communicator *comm, mpi_request *request_lists,
                                            int n) {
  return request_lists + 2 * (size_t)comm->topology.size * (size_t)n;
}
/* Posts a receive from `peer` and a send to it. An empty one is left out, on both ranks. */
halay_status requests_post(communicator *comm, mpi_request *requests, int peer, int tag,
                           void *receive, size_t receive_bytes, const void *send,
                           size_t send_bytes);
/* Sets `pending` to a rank whose requests are not done, or to -1. */
halay_status requests_test(communicator *comm, mpi_request *requests, int *pending);

/* ---- Blocking collectives, which work in place. */

halay_status comm_allgather(communicator *comm, void *buffer, size_t bytes_each);
/* As MPI_Allgatherv. Rank r gives the bytes from cuts[r] to cuts[r + 1], fewer than 2 GiB. */
halay_status comm_allgather_ragged(communicator *comm, void *buffer, const size_t *cuts);
halay_status comm_broadcast(communicator *comm, void *buffer, size_t bytes, int root);
/* An allreduce with bitwise or. */
halay_status comm_merge_bits(communicator *comm, uint8_t *bits, size_t bytes);

/* What this rank sends to one peer `from` its memory, and receives from it `to` its memory. */
typedef struct sendrecv {
  const void *from;
  size_t from_bytes;
  void *to;
  size_t to_bytes;
} sendrecv;

/* Returns at most `most` bytes of the send and of the receive, from byte `at` on. */
sendrecv sendrecv_piece(sendrecv whole, size_t at, size_t most);
/* As MPI_Alltoallv. Takes one sendrecv for each rank, and ignores this rank's own. */
halay_status comm_exchange(communicator *comm, const sendrecv *sendrecvs);
