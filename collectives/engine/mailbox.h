/* One round: every member's one message reaches all the others. Nothing here blocks. */
#ifndef HALAY_COLLECTIVES_ENGINE_MAILBOX_H
#define HALAY_COLLECTIVES_ENGINE_MAILBOX_H

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"

typedef struct mailbox mailbox;

halay_status mailbox_create(communicator *comm, mailbox **result);
/* Between rounds. */
void mailbox_destroy(mailbox *self);

/* A message has a multiple of 8 bytes, and starts with a uint64_t, which mailbox_send sets to its
 * length. This rank's is drafted before the round, and all are valid from its end until the next
 * call. */
buffer *mailbox_draft(mailbox *self);
const void *mailbox_message(const mailbox *self, int rank);

/* Whether word has come that another member has begun the next round. */
halay_status mailbox_peek(mailbox *self, bool *has_mail);
halay_status mailbox_send(mailbox *self);
halay_status mailbox_test(mailbox *self, bool *is_complete);

/* Whether the round under way still waits for that rank, which may be a relay. */
bool mailbox_awaits(const mailbox *self, int rank);

#endif
