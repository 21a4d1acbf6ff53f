/* Which members have submitted which names. Every member applies the same messages in the same
 * order, so all hold the same ledger and draw the same conclusions, with no coordinator.
 *
 * It is also the cache: a name that comes again with the same specs travels as its number, and a
 * run of numbers as two. */
#ifndef HALAY_COLLECTIVES_ENGINE_OP_TABLE_H
#define HALAY_COLLECTIVES_ENGINE_OP_TABLE_H

#include "collectives/engine/handle.h"
#include "collectives/engine/round.h"
#include "core/containers/list.h"

typedef enum member_state { MEMBER_ACTIVE, MEMBER_JOINED, MEMBER_LEFT } member_state;

/* One rank's idea of a name. */
typedef struct submission {
  op_spec *specs;
  size_t count;
  int rank;
} submission;

typedef struct op_table_entry {
  named key;
  uint32_t number;
  submission expected;
  submission conflicting; /* the first that differed, if any */
  halay_handle *mine;
  int submitters;
  uint8_t has_submitted[]; /* a bit for each rank; then the name */
} op_table_entry;

typedef struct op_table {
  communicator *comm;
  const int *members;
  name_table by_name;
  list by_number;
  list open;              /* submitted by some */
  list ready;             /* by all that are present, in the order to run them */
  handle_queue announced; /* this rank's, in the round under way */
  uint8_t *member_states;
  int joined, left, last_to_join;
} op_table;

halay_status op_table_init(op_table *self, communicator *comm, const int *members);
void op_table_free(op_table *self);

/* Writes this rank's message, and takes the handles out of `news`. */
halay_status op_table_announce(op_table *self, handle_queue *unannounced, member_state own,
                               const last_seen_op *last_op, buffer *message);
/* Reads a whole round. Entries that can never run leave this rank's handles in `ended`. */
halay_status op_table_apply(op_table *self, round_exchange *round, handle_queue *ended);
/* Makes a ready entry idle again. */
void op_table_close_entry(const op_table *self, op_table_entry *done);

static inline bool has_submitted(const op_table_entry *entry, int rank) {
  return entry->has_submitted[rank / 8] >> rank % 8 & 1;
}

#endif
