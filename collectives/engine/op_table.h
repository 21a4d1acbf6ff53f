/* Records which members of a process set have submitted which names. Every member applies the same
 * messages in the same order, so all hold the same table and decide alike, with no coordinator.
 *
 * The table is also a cache. A name that comes again with the same specs is sent as its number, and
 * consecutive numbers are sent as a range. */
#pragma once

#include "collectives/engine/handle.h"
#include "collectives/engine/round.h"
#include "core/containers/list.h"

typedef enum member_state { MEMBER_ACTIVE, MEMBER_JOINED, MEMBER_LEFT } member_state;

/* The specs that one rank submitted under a name. */
typedef struct submission {
  op_spec *specs;
  size_t count;
  int rank;
} submission;

typedef struct op_table_entry {
  const char *name;
  UT_hash_handle hh;
  uint32_t number;
  submission expected;
  submission conflicting; /* the first submission that differed from `expected`, if any */
  halay_handle *mine;
  int submitters;
  uint8_t has_submitted[]; /* a bit for each rank; the name's text follows */
} op_table_entry;

typedef struct op_table {
  communicator *comm;
  op_table_entry *by_name;
  list by_number;
  list open;              /* entries that only some members have submitted */
  list ready;             /* entries that can run, in the order to run them */
  handle_queue announced; /* this rank's handles that went as records in the round under way */
  uint8_t *member_states;
  int joined, left; /* how many members are in each of those states */
  int last_to_join;
} op_table;

halay_status op_table_init(op_table *self, communicator *comm);
void op_table_free(op_table *self);

/* Writes this rank's message, and empties `unannounced`. */
halay_status op_table_announce(op_table *self, handle_queue *unannounced, member_state own,
                               const last_seen_op *last_op, buffer *message);
/* Applies all the messages of a round. This rank's handles that can never run go to `ended`. */
halay_status op_table_apply(op_table *self, round_exchange *round, handle_queue *ended);
/* Resets an entry, so that its name can be submitted again. */
void op_table_close_entry(const op_table *self, op_table_entry *done);

/* Whether a peer has submitted `name` but not the operation of `handle`, while this rank has done
 * the opposite. */
bool op_table_holds_up(const op_table *self, const char *name, const halay_handle *handle);

static inline bool has_submitted(const op_table_entry *entry, int rank) {
  return entry->has_submitted[rank / 8] >> rank % 8 & 1;
}
