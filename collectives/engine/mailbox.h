/* One round: every member's one message reaches all the others. Nothing here blocks. */
#ifndef HALAY_COLLECTIVES_ENGINE_MAILBOX_H
#define HALAY_COLLECTIVES_ENGINE_MAILBOX_H

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"

typedef struct round_exchange round_exchange;

halay_status round_create(communicator *comm, round_exchange **result);
/* Between rounds. */
void round_destroy(round_exchange *self);

/* A message has a multiple of 8 bytes, and starts with a uint64_t, which round_send sets to its
 * length. This rank's is drafted before the round, and all are valid from its end until the next
 * call. */
buffer *round_own_message(round_exchange *self);
const void *round_message_of(const round_exchange *self, int rank);

/* Whether word has come that another member has begun the next round. */
halay_status round_peek(round_exchange *self, bool *has_begun);
halay_status round_send(round_exchange *self);
halay_status round_test(round_exchange *self, bool *is_complete);

/* Whether the round under way still waits for that rank, which may be a relay. */
bool round_awaits(const round_exchange *self, int rank);

#endif
