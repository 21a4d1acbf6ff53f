/* A round of negotiation is an allgather, in which each member of a process set gives one message
 * of any length. No call here blocks. */
#pragma once

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"

typedef struct round_exchange round_exchange;

halay_status round_create(communicator *comm, round_exchange **result);
/* No round may be under way. */
void round_destroy(round_exchange *self);

/* The caller writes this rank's message here before round_send. A message has a multiple of 8 bytes
 * and starts with a uint64_t, which round_send sets to its length. */
buffer *round_own_message(round_exchange *self);
/* The messages are valid from the end of a round until the next peek or send. */
const void *round_message_of(const round_exchange *self, int rank);

/* Finds out whether another member has begun the next round. */
halay_status round_peek(round_exchange *self, bool *has_begun);
halay_status round_send(round_exchange *self);
halay_status round_test(round_exchange *self, bool *is_complete);

/* Whether the round under way still waits for `rank`, which may be only a relay. */
bool round_awaits(const round_exchange *self, int rank);
