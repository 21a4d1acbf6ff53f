/* One message of any length, on its way to or from one rank. Nothing here blocks. */
#ifndef HALAY_COLLECTIVES_ENGINE_MESSAGE_H
#define HALAY_COLLECTIVES_ENGINE_MESSAGE_H

#include "collectives/comm/internal.h"
#include "core/containers/buffer.h"

typedef enum arrival { NOT_POSTED, FIRST_PART, SECOND_PART, ARRIVED } arrival;

typedef struct incoming_message {
  buffer message;
  arrival stage;
  MPI_Request request;
} incoming_message;

/* Takes it as far as it has come. */
halay_status message_receive(communicator *comm, incoming_message *self, int peer);

typedef struct outgoing_message {
  int parts_in_flight;
  MPI_Request requests[2];
} outgoing_message;

/* The message starts with a uint64_t, which becomes its length. */
halay_status message_send(communicator *comm, outgoing_message *self, buffer *message, int peer);
halay_status message_test(communicator *comm, outgoing_message *self);

#endif
