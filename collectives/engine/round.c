#include "collectives/engine/round.h"

#include "collectives/comm/exchange.h"
#include "core/util.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* ---- One message between two ranks. Its receive is posted before its length is known. So a
 * message goes in two parts, and the first is short but usually holds all of it. */

enum { FIRST_PART_BYTES = 1024 };

typedef enum arrival { NOT_POSTED, FIRST_PART, SECOND_PART, ARRIVED } arrival;

typedef struct incoming_message {
  buffer message;
  arrival stage;
  mpi_request request;
} incoming_message;

typedef struct outgoing_message {
  int parts_in_flight;
  mpi_request requests[2];
} outgoing_message;

static halay_status message_receive(communicator *comm, incoming_message *self, int peer) {
  buffer *message = &self->message;
  if (self->stage == ARRIVED) return HALAY_OK;
  if (self->stage == NOT_POSTED) {
    TRY(buffer_reserve(message, FIRST_PART_BYTES));
    TRY_MPI(comm, mpi_post_receive(comm->mpi, message->data, FIRST_PART_BYTES, peer, TAG_ROUND,
                                   &self->request));
    self->stage = FIRST_PART;
  }
  bool is_done = false;
  TRY_MPI(comm, mpi_poll(&self->request, &is_done));
  if (!is_done) return HALAY_OK;
  message->bytes = *(const uint64_t *)message->data;
  if (self->stage == SECOND_PART || message->bytes <= FIRST_PART_BYTES) {
    self->stage = ARRIVED;
    return HALAY_OK;
  }
  self->stage = SECOND_PART;
  TRY(buffer_reserve(message, message->bytes));
  TRY_MPI(comm, mpi_post_receive(comm->mpi, message->data + FIRST_PART_BYTES,
                                 message->bytes - FIRST_PART_BYTES, peer, TAG_ROUND_REST,
                                 &self->request));
  return HALAY_OK;
}

static halay_status message_send(communicator *comm, outgoing_message *self, buffer *message,
                                 int peer) {
  if (message->bytes > INT_MAX)
    return FAIL(HALAY_ERROR_RESOURCE, "the names of the pending operations take over 2 GiB");
  /* MPI may be reading the message for another peer, so an unchanged length is not written. */
  if (*(uint64_t *)message->data != message->bytes) *(uint64_t *)message->data = message->bytes;
  size_t first = min_size(message->bytes, FIRST_PART_BYTES);
  TRY_MPI(comm, mpi_post_send(comm->mpi, message->data, first, peer, TAG_ROUND,
                              &self->requests[self->parts_in_flight++]));
  if (message->bytes > first)
    TRY_MPI(comm, mpi_post_send(comm->mpi, message->data + first, message->bytes - first, peer,
                                TAG_ROUND_REST, &self->requests[self->parts_in_flight++]));
  return HALAY_OK;
}

static halay_status message_test(communicator *comm, outgoing_message *self) {
  for (bool is_done = true; is_done && self->parts_in_flight > 0; self->parts_in_flight -= is_done)
    TRY_MPI(comm, mpi_poll(&self->requests[self->parts_in_flight - 1], &is_done));
  return HALAY_OK;
}

/* ---- A round. Without relays, a rank exchanges messages with all other ranks at once. With
 * relays, it has one peer for each stage and sends that peer a bundle: the bundle's length, then
 * messages, from the sender's own backward. A message that equals the one before it is sent as the
 * length 0, so ranks that announce the same names cost no more than one rank does. */

typedef struct round_peer {
  int gap, to, from; /* `to` is the rank `gap` after this one, and `from` is `gap` before it */
  incoming_message in;
  outgoing_message out;
  buffer bundle;
} round_peer;

struct round_exchange {
  communicator *comm;
  bool is_relayed;
  buffer own;
  const void **messages; /* indexed by rank; set as each message arrives */
  int peer_count, peers_read;
  round_peer peers[];
};

static int ranks_away(const round_exchange *self, int gap) {
  return rank_after(&self->comm->topology, self->comm->topology.rank, gap);
}

halay_status round_create(communicator *comm, round_exchange **result) {
  size_t ranks = (size_t)comm->topology.size;
  round_exchange *made = *result = calloc(
      1, sizeof *made + (comm_is_relayed(comm) ? 8 * sizeof(int) : ranks) * sizeof made->peers[0]);
  if (!made) return OUT_OF_MEMORY("a process set's messages");
  made->comm = comm;
  made->is_relayed = comm_is_relayed(comm);
  for (int gap = 1; gap < comm->topology.size; gap += made->is_relayed ? gap : 1)
    made->peers[made->peer_count++] =
        (round_peer){.gap = gap, .to = ranks_away(made, gap), .from = ranks_away(made, -gap)};
  made->messages = calloc(ranks, sizeof *made->messages);
  return made->messages ? HALAY_OK : OUT_OF_MEMORY("a process set's messages");
}

void round_destroy(round_exchange *self) {
  if (!self) return;
  for (round_peer *peer = self->peers; peer < self->peers + self->peer_count; peer++) {
    free(peer->in.message.data);
    free(peer->bundle.data);
  }
  free(self->own.data);
  free(self->messages);
  free(self);
}

buffer *round_own_message(round_exchange *self) { return &self->own; }
const void *round_message_of(const round_exchange *self, int rank) { return self->messages[rank]; }

halay_status round_peek(round_exchange *self, bool *has_begun) {
  *has_begun = false;
  for (round_peer *peer = self->peers; peer < self->peers + self->peer_count && !*has_begun;
       peer++) {
    TRY(message_receive(self->comm, &peer->in, peer->from));
    *has_begun = peer->in.stage != FIRST_PART;
  }
  return HALAY_OK;
}

static size_t length_of(const void *message) { return *(const uint64_t *)message; }

static halay_status send_bundle(round_exchange *self, round_peer *peer) {
  const uint64_t nothing = 0;
  const void *previous = NULL;
  peer->bundle.bytes = 0;
  TRY(buffer_append(&peer->bundle, &nothing, sizeof nothing));
  for (int i = 0; i < relayed_parts(&self->comm->topology, peer->gap); i++) {
    const void *message = self->messages[ranks_away(self, -i)];
    bool repeats = previous && length_of(previous) == length_of(message) &&
                   (previous == message || memcmp(previous, message, length_of(message)) == 0);
    TRY(repeats ? buffer_append(&peer->bundle, &nothing, sizeof nothing)
                : buffer_append(&peer->bundle, message, length_of(message)));
    previous = message;
  }
  return message_send(self->comm, &peer->out, &peer->bundle, peer->to);
}

static void read_bundle(round_exchange *self, const round_peer *peer) {
  const char *at = peer->in.message.data + sizeof(uint64_t);
  const void *message = NULL;
  for (int i = 0; i < relayed_parts(&self->comm->topology, peer->gap); i++) {
    if (length_of(at) > 0) message = at;
    at += length_of(at) > 0 ? length_of(at) : sizeof(uint64_t);
    self->messages[ranks_away(self, -peer->gap - i)] = message;
  }
}

halay_status round_send(round_exchange *self) {
  *(uint64_t *)self->own.data = self->own.bytes;
  self->messages[self->comm->topology.rank] = self->own.data;
  self->peers_read = 0;
  if (self->is_relayed) return self->peer_count > 0 ? send_bundle(self, &self->peers[0]) : HALAY_OK;
  for (round_peer *peer = self->peers; peer < self->peers + self->peer_count; peer++)
    TRY(message_send(self->comm, &peer->out, &self->own, peer->to));
  return HALAY_OK;
}

bool round_awaits(const round_exchange *self, int rank) {
  for (int i = 0; i < self->peer_count; i++) {
    const round_peer *peer = &self->peers[i];
    /* Only the current relay stage counts, since the later stages may just be waiting for it. */
    bool is_current = !self->is_relayed || i == self->peers_read;
    if (is_current && peer->in.stage != ARRIVED && peer->from == rank) return true;
    if ((!self->is_relayed || self->peers_read == self->peer_count) &&
        peer->out.parts_in_flight > 0 && peer->to == rank)
      return true;
  }
  return false;
}

halay_status round_test(round_exchange *self, bool *is_complete) {
  bool is_all_sent = true;
  for (int i = 0; i < self->peer_count; i++) {
    round_peer *peer = &self->peers[i];
    TRY(message_receive(self->comm, &peer->in, peer->from));
    TRY(message_test(self->comm, &peer->out));
    is_all_sent &= peer->out.parts_in_flight == 0;
    if (i != self->peers_read || peer->in.stage != ARRIVED) continue;
    self->peers_read++;
    if (self->is_relayed)
      read_bundle(self, peer);
    else
      self->messages[peer->from] = peer->in.message.data;
    if (self->is_relayed && self->peers_read < self->peer_count) TRY(send_bundle(self, peer + 1));
  }
  *is_complete = is_all_sent && self->peers_read == self->peer_count;
  for (int i = 0; *is_complete && i < self->peer_count; i++) self->peers[i].in.stage = NOT_POSTED;
  return HALAY_OK;
}
