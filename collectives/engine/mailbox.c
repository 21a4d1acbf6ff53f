/* A round goes over links. Without relays there is one for each other rank, and all are used at
 * once. With them there is one for each stage, and a letter is a bundle: its length, then messages,
 * from the sender's own backward. A message that equals the one before it is sent as the length 0,
 * so ranks that announce the same names cost no more than one. */
#include "collectives/engine/mailbox.h"

#include "collectives/engine/message.h"

#include <stdlib.h>
#include <string.h>

typedef struct round_link {
  int gap; /* to the rank that it sends to, and from the one it hears from */
  incoming_letter in;
  outgoing_letter out;
  buffer bundle;
} round_link;

struct mailbox {
  communicator *comm;
  bool is_relayed;
  buffer own;
  const void **messages; /* for each rank, once it has arrived */
  int link_count, links_read;
  round_link links[];
};

halay_status mailbox_create(communicator *comm, mailbox **result) {
  size_t ranks = (size_t)comm->topology.size;
  mailbox *made = *result = calloc(
      1, sizeof *made + (comm_is_relayed(comm) ? 8 * sizeof(int) : ranks) * sizeof made->links[0]);
  if (!made) return OUT_OF_MEMORY("a process set's messages");
  made->comm = comm;
  made->is_relayed = comm_is_relayed(comm);
  for (int gap = 1; gap < comm->topology.size; gap += made->is_relayed ? gap : 1)
    made->links[made->link_count++].gap = gap;
  made->messages = calloc(ranks, sizeof *made->messages);
  return made->messages ? HALAY_OK : OUT_OF_MEMORY("a process set's messages");
}

void mailbox_destroy(mailbox *self) {
  if (!self) return;
  for (round_link *link = self->links; link < self->links + self->link_count; link++) {
    free(link->in.message.data);
    free(link->bundle.data);
  }
  free(self->own.data);
  free(self->messages);
  free(self);
}

buffer *mailbox_draft(mailbox *self) { return &self->own; }
const void *mailbox_message(const mailbox *self, int rank) { return self->messages[rank]; }

static int ranks_away(const mailbox *self, int gap) {
  return rank_after(&self->comm->topology, self->comm->topology.rank, gap);
}

static halay_status receive(mailbox *self, round_link *link) {
  return letter_receive(self->comm, &link->in, ranks_away(self, -link->gap));
}

halay_status mailbox_peek(mailbox *self, bool *has_mail) {
  *has_mail = false;
  for (round_link *link = self->links; link < self->links + self->link_count && !*has_mail;
       link++) {
    TRY(receive(self, link));
    *has_mail = link->in.stage != FIRST_PART;
  }
  return HALAY_OK;
}

static size_t length_of(const void *message) { return *(const uint64_t *)message; }

static halay_status send_bundle(mailbox *self, round_link *link) {
  const uint64_t nothing = 0;
  const void *previous = NULL;
  link->bundle.bytes = 0;
  TRY(buffer_append(&link->bundle, &nothing, sizeof nothing));
  for (int i = 0; i < relayed_parts(&self->comm->topology, link->gap); i++) {
    const void *message = self->messages[ranks_away(self, -i)];
    bool repeats = previous && length_of(previous) == length_of(message) &&
                   (previous == message || memcmp(previous, message, length_of(message)) == 0);
    TRY(repeats ? buffer_append(&link->bundle, &nothing, sizeof nothing)
                : buffer_append(&link->bundle, message, length_of(message)));
    previous = message;
  }
  return letter_send(self->comm, &link->out, &link->bundle, ranks_away(self, link->gap));
}

static void read_bundle(mailbox *self, const round_link *link) {
  const char *at = link->in.message.data + sizeof(uint64_t);
  const void *message = NULL;
  for (int i = 0; i < relayed_parts(&self->comm->topology, link->gap); i++) {
    if (length_of(at) > 0) message = at;
    at += length_of(at) > 0 ? length_of(at) : sizeof(uint64_t);
    self->messages[ranks_away(self, -link->gap - i)] = message;
  }
}

halay_status mailbox_send(mailbox *self) {
  *(uint64_t *)self->own.data = self->own.bytes;
  self->messages[self->comm->topology.rank] = self->own.data;
  self->links_read = 0;
  if (self->is_relayed) return self->link_count > 0 ? send_bundle(self, &self->links[0]) : HALAY_OK;
  for (round_link *link = self->links; link < self->links + self->link_count; link++)
    TRY(letter_send(self->comm, &link->out, &self->own, ranks_away(self, link->gap)));
  return HALAY_OK;
}

bool mailbox_awaits(const mailbox *self, int rank) {
  for (int i = 0; i < self->link_count; i++) {
    const round_link *link = &self->links[i];
    /* Later stages may only be held up by this one. */
    bool is_heeded = !self->is_relayed || i == self->links_read;
    if (is_heeded && link->in.stage != ARRIVED && ranks_away(self, -link->gap) == rank) return true;
    if ((!self->is_relayed || self->links_read == self->link_count) &&
        link->out.parts_under_way > 0 && ranks_away(self, link->gap) == rank)
      return true;
  }
  return false;
}

halay_status mailbox_test(mailbox *self, bool *is_complete) {
  bool is_all_sent = true;
  for (int i = 0; i < self->link_count; i++) {
    round_link *link = &self->links[i];
    TRY(receive(self, link));
    TRY(letter_test(self->comm, &link->out));
    is_all_sent &= link->out.parts_under_way == 0;
    if (i != self->links_read || link->in.stage != ARRIVED) continue;
    self->links_read++;
    if (self->is_relayed)
      read_bundle(self, link);
    else
      self->messages[ranks_away(self, -link->gap)] = link->in.message.data;
    if (self->is_relayed && self->links_read < self->link_count) TRY(send_bundle(self, link + 1));
  }
  *is_complete = is_all_sent && self->links_read == self->link_count;
  for (int i = 0; *is_complete && i < self->link_count; i++) self->links[i].in.stage = NOT_POSTED;
  return HALAY_OK;
}
