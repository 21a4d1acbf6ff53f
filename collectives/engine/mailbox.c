/* Receives are posted before a message's length is known. So it goes in two parts, of which the
 * first is short, and is usually all there is. */
#include "collectives/engine/mailbox.h"

#include "collectives/mpi_set.h"
#include "core/util.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_PART_BYTES = 1024 };

typedef enum arrival { NOT_POSTED, FIRST_PART, SECOND_PART, ARRIVED } arrival;

typedef struct correspondent {
  buffer message;
  arrival stage;
  MPI_Request receiving, sending[2];
} correspondent;

struct mailbox {
  process_set *set;
  correspondent of[];
};

halay_status mailbox_create(process_set *set, mailbox **result) {
  mailbox *made = *result = calloc(1, sizeof *made + (size_t)set->layout.size * sizeof made->of[0]);
  if (!made) return OUT_OF_MEMORY("a process set's messages");
  made->set = set;
  for (int rank = 0; rank < set->layout.size; rank++) {
    made->of[rank].sending[0] = made->of[rank].sending[1] = MPI_REQUEST_NULL;
    TRY(buffer_reserve(&made->of[rank].message, FIRST_PART_BYTES));
  }
  return HALAY_OK;
}

void mailbox_destroy(mailbox *self) {
  for (int rank = 0; self && rank < self->set->layout.size; rank++)
    free(self->of[rank].message.data);
  free(self);
}

buffer *mailbox_message(mailbox *self, int rank) { return &self->of[rank].message; }

static halay_status receive_from(mailbox *self, int peer) {
  process_set *set = self->set;
  correspondent *other = &self->of[peer];
  buffer *message = &other->message;
  if (other->stage == ARRIVED) return HALAY_OK;
  if (other->stage == NOT_POSTED) {
    TRY_MPI(set, MPI_Irecv, message->data, FIRST_PART_BYTES, MPI_BYTE, peer, TAG_ROUND, set->comm,
            &other->receiving);
    other->stage = FIRST_PART;
  }
  int done = 0;
  TRY_MPI(set, MPI_Test, &other->receiving, &done, MPI_STATUS_IGNORE);
  if (!done) return HALAY_OK;
  message->bytes = *(const uint64_t *)message->data;
  if (other->stage == SECOND_PART || message->bytes <= FIRST_PART_BYTES) {
    other->stage = ARRIVED;
    return HALAY_OK;
  }
  other->stage = SECOND_PART;
  TRY(buffer_reserve(message, message->bytes));
  TRY_MPI(set, MPI_Irecv, message->data + FIRST_PART_BYTES,
          (int)(message->bytes - FIRST_PART_BYTES), MPI_BYTE, peer, TAG_ROUND_REST, set->comm,
          &other->receiving);
  return HALAY_OK;
}

halay_status mailbox_peek(mailbox *self, bool *has_mail) {
  *has_mail = false;
  for (int n = 0; n < self->set->layout.size - 1 && !*has_mail; n++) {
    int peer = nth_peer(&self->set->layout, n);
    TRY(receive_from(self, peer));
    *has_mail = self->of[peer].stage != FIRST_PART;
  }
  return HALAY_OK;
}

halay_status mailbox_send(mailbox *self) {
  process_set *set = self->set;
  buffer *message = &self->of[set->layout.rank].message;
  if (message->bytes > INT_MAX)
    return FAIL(HALAY_ERROR_RESOURCE, "the names of the pending operations take over 2 GiB");
  *(uint64_t *)message->data = message->bytes;
  size_t first = min_size(message->bytes, FIRST_PART_BYTES);
  for (int n = 0; n < set->layout.size - 1; n++) {
    int peer = nth_peer(&set->layout, n);
    MPI_Request *sending = self->of[peer].sending;
    TRY_MPI(set, MPI_Isend, message->data, (int)first, MPI_BYTE, peer, TAG_ROUND, set->comm,
            &sending[0]);
    if (message->bytes > first)
      TRY_MPI(set, MPI_Isend, message->data + first, (int)(message->bytes - first), MPI_BYTE, peer,
              TAG_ROUND_REST, set->comm, &sending[1]);
  }
  return HALAY_OK;
}

bool mailbox_awaits(const mailbox *self, int rank) {
  const correspondent *other = &self->of[rank];
  return rank != self->set->layout.rank &&
         (other->stage != ARRIVED || other->sending[0] != MPI_REQUEST_NULL ||
          other->sending[1] != MPI_REQUEST_NULL);
}

halay_status mailbox_test(mailbox *self, bool *is_complete) {
  process_set *set = self->set;
  *is_complete = true;
  for (int n = 0; n < set->layout.size - 1; n++) {
    int peer = nth_peer(&set->layout, n);
    if (!mailbox_awaits(self, peer)) continue;
    TRY(receive_from(self, peer));
    int done = 0;
    for (int part = 0; part < 2; part++)
      if (self->of[peer].sending[part] != MPI_REQUEST_NULL)
        TRY_MPI(set, MPI_Test, &self->of[peer].sending[part], &done, MPI_STATUS_IGNORE);
    *is_complete &= !mailbox_awaits(self, peer);
  }
  for (int rank = 0; *is_complete && rank < set->layout.size; rank++)
    self->of[rank].stage = NOT_POSTED;
  return HALAY_OK;
}
