/* One message of any length, on its way to or from one rank. Nothing here blocks. */
#ifndef HALAY_COLLECTIVES_ENGINE_MESSAGE_H
#define HALAY_COLLECTIVES_ENGINE_MESSAGE_H

#include "collectives/comm/internal.h"
#include "core/containers/buffer.h"

typedef enum arrival { NOT_POSTED, FIRST_PART, SECOND_PART, ARRIVED } arrival;

typedef struct incoming_letter {
  buffer message;
  arrival stage;
  MPI_Request request;
} incoming_letter;

/* Takes it as far as it has come. */
halay_status letter_receive(communicator *comm, incoming_letter *self, int peer);

typedef struct outgoing_letter {
  int parts_under_way;
  MPI_Request requests[2];
} outgoing_letter;

/* The message starts with a uint64_t, which becomes its length. */
halay_status letter_send(communicator *comm, outgoing_letter *self, buffer *message, int peer);
halay_status letter_test(communicator *comm, outgoing_letter *self);

#endif
