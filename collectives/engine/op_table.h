/* Which members have submitted which names. Every member applies the same messages in the same
 * order, so all hold the same ledger and draw the same conclusions, with no coordinator.
 *
 * It is also the cache: a name that comes again with the same specs travels as its number, and a
 * run of numbers as two. */
#ifndef HALAY_COLLECTIVES_ENGINE_OP_TABLE_H
#define HALAY_COLLECTIVES_ENGINE_OP_TABLE_H

#include "collectives/comm/waiting.h"
#include "collectives/engine/handle.h"
#include "collectives/engine/mailbox.h"
#include "core/containers/list.h"

typedef enum presence { PRESENT, JOINED, LEFT } presence;

/* One rank's idea of a name. */
typedef struct version {
  op_spec *specs;
  size_t count;
  int rank;
} version;

typedef struct ledger_entry {
  named key;
  uint32_t number;
  version agreed;
  version odd; /* the first that differed, if any */
  halay_handle *mine;
  int submitters;
  uint8_t has_submitted[]; /* a bit for each rank; then the name */
} ledger_entry;

typedef struct ledger {
  process_set *set;
  const int *members;
  name_table by_name;
  list by_number;
  list open;              /* submitted by some */
  list ready;             /* by all that are present, in the order to run them */
  handle_queue announced; /* this rank's, in the round under way */
  uint8_t *presences;
  int joined, left, last_to_join;
} ledger;

halay_status ledger_init(ledger *self, process_set *set, const int *members);
void ledger_free(ledger *self);

/* Writes this rank's message, and takes the handles out of `news`. */
halay_status ledger_announce(ledger *self, handle_queue *news, presence own, const sighting *latest,
                             buffer *message);
/* Reads a whole round. Entries that can never run leave this rank's handles in `ended`. */
halay_status ledger_apply(ledger *self, mailbox *mail, handle_queue *ended);
/* Makes a ready entry idle again. */
void ledger_close_entry(const ledger *self, ledger_entry *done);

static inline bool has_submitted(const ledger_entry *name, int rank) {
  return name->has_submitted[rank / 8] >> rank % 8 & 1;
}
static inline int kind_of(const ledger_entry *name) { return name->agreed.specs[0].kind; }

/* In verdict.c. Whether an open entry is ready; or an error, with its text, if it can never be. */
halay_status ledger_judge(const ledger *self, const ledger_entry *name, bool *is_ready);

#endif
