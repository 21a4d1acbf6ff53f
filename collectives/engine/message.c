/* A receive is posted before the length is known. So a letter goes in two parts, of which the first
 * is short, and is usually all there is. */
#include "collectives/engine/message.h"

#include "core/util.h"

#include <limits.h>

enum { FIRST_PART_BYTES = 1024 };

halay_status message_receive(communicator *comm, incoming_message *self, int peer) {
  buffer *message = &self->message;
  if (self->stage == ARRIVED) return HALAY_OK;
  if (self->stage == NOT_POSTED) {
    TRY(buffer_reserve(message, FIRST_PART_BYTES));
    TRY_MPI(comm, MPI_Irecv, message->data, FIRST_PART_BYTES, MPI_BYTE, peer, TAG_ROUND,
            comm->mpi_comm, &self->request);
    self->stage = FIRST_PART;
  }
  int done = 0;
  TRY_MPI(comm, MPI_Test, &self->request, &done, MPI_STATUS_IGNORE);
  if (!done) return HALAY_OK;
  message->bytes = *(const uint64_t *)message->data;
  if (self->stage == SECOND_PART || message->bytes <= FIRST_PART_BYTES) {
    self->stage = ARRIVED;
    return HALAY_OK;
  }
  self->stage = SECOND_PART;
  TRY(buffer_reserve(message, message->bytes));
  TRY_MPI(comm, MPI_Irecv, message->data + FIRST_PART_BYTES,
          (int)(message->bytes - FIRST_PART_BYTES), MPI_BYTE, peer, TAG_ROUND_REST, comm->mpi_comm,
          &self->request);
  return HALAY_OK;
}

halay_status message_send(communicator *comm, outgoing_message *self, buffer *message, int peer) {
  if (message->bytes > INT_MAX)
    return FAIL(HALAY_ERROR_RESOURCE, "the names of the pending operations take over 2 GiB");
  /* MPI may be reading it for another rank. */
  if (*(uint64_t *)message->data != message->bytes) *(uint64_t *)message->data = message->bytes;
  size_t first = min_size(message->bytes, FIRST_PART_BYTES);
  TRY_MPI(comm, MPI_Isend, message->data, (int)first, MPI_BYTE, peer, TAG_ROUND, comm->mpi_comm,
          &self->requests[self->parts_in_flight++]);
  if (message->bytes > first)
    TRY_MPI(comm, MPI_Isend, message->data + first, (int)(message->bytes - first), MPI_BYTE, peer,
            TAG_ROUND_REST, comm->mpi_comm, &self->requests[self->parts_in_flight++]);
  return HALAY_OK;
}

halay_status message_test(communicator *comm, outgoing_message *self) {
  for (int done = 1; done && self->parts_in_flight > 0; self->parts_in_flight -= done)
    TRY_MPI(comm, MPI_Test, &self->requests[self->parts_in_flight - 1], &done, MPI_STATUS_IGNORE);
  return HALAY_OK;
}
