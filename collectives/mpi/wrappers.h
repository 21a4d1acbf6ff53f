/* The MPI calls that Halay makes. No type or constant of MPI's appears here, so only this folder
 * depends on MPI's ABI. A failure sets the error text, which names the MPI function. A length is in
 * bytes and must be under 2 GiB. */
#pragma once

#include "core/status.h"

#include <stdbool.h>

/* A NULL `pointer` means none. A handle must be none before a call writes to it (abi.h). */
typedef struct mpi_communicator {
  void *pointer;
} mpi_communicator;
typedef struct mpi_request {
  void *pointer;
} mpi_request;

/* ---- Communicators. */

/* Converts halay_options.mpi_comm, where 0 means MPI_COMM_WORLD. */
halay_status mpi_from_option(int64_t option, mpi_communicator *comm);
halay_status mpi_rank_and_size(mpi_communicator comm, int *rank, int *size);
/* Makes MPI return errors on `comm` instead of aborting the job. */
halay_status mpi_return_errors(mpi_communicator comm);

/* These are collective, and block with no deadline. A negative `color` gives this rank none. */
halay_status mpi_pick_ranks(mpi_communicator comm, const int *ranks, size_t count,
                            mpi_communicator *result);
halay_status mpi_split(mpi_communicator comm, int color, mpi_communicator *result);
halay_status mpi_split_by_host(mpi_communicator comm, mpi_communicator *result);
halay_status mpi_free_communicator(mpi_communicator comm);
halay_status mpi_allgather_in_place(mpi_communicator comm, void *data, size_t bytes_each);

/* ---- Requests. None of these calls blocks. */

halay_status mpi_post_send(mpi_communicator comm, const void *data, size_t bytes, int peer, int tag,
                           mpi_request *request);
halay_status mpi_post_receive(mpi_communicator comm, void *data, size_t bytes, int peer, int tag,
                              mpi_request *request);
halay_status mpi_post_broadcast(mpi_communicator comm, void *data, size_t bytes, int root,
                                mpi_request *request);
halay_status mpi_post_bitwise_or(mpi_communicator comm, void *data, size_t bytes,
                                 mpi_request *request);
/* MPI may write to `copy` until the request is done. */
halay_status mpi_post_duplicate(mpi_communicator comm, mpi_communicator *copy,
                                mpi_request *request);
/* A request that is done becomes none, and none counts as done. */
halay_status mpi_poll(mpi_request *request, bool *is_done);
/* Gives the length of the next message from `peer`, or 0 if no message has arrived. */
halay_status mpi_probe_length(mpi_communicator comm, int peer, int tag, size_t *bytes);

/* ---- Short messages about faults and stalls. MPI's errors are ignored and the error text is kept,
 * so that the first fault is the one reported. */

/* Waits for the send until now_seconds() reaches `deadline`. MPI may read `data` after that. */
void mpi_try_send(mpi_communicator comm, const void *data, size_t bytes, int peer, int tag,
                  double deadline);
/* Receives a message that has arrived from any rank. Returns the sender, or -1 if there is none. */
int mpi_try_receive(mpi_communicator comm, void *data, size_t bytes, int tag);
