/* What a rank remembers of its own run: its last operations, and where its time went. */
#ifndef HALAY_COLLECTIVES_ENGINE_OP_HISTORY_H
#define HALAY_COLLECTIVES_ENGINE_OP_HISTORY_H

#include "collectives/comm/waiting.h"

enum { RING_LENGTH = 16 };

typedef struct journal {
  struct {
    int kind;
    sighting what;
  } ring[RING_LENGTH];
  size_t count; /* of all that were ever noted */

  double began_at;
  double blocked_seconds; /* the program's threads, for an operation or a turn */
  double waiting_seconds; /* the part of that with nothing to do */
  double turn_seconds;
  double communication_seconds; /* any thread, running operations and turns */
} journal;

void journal_note(journal *self, int kind, const char *name, int64_t step);
void journal_write_ring(const journal *self, int rank, const logger *log);

/* Collective. Rank 0 logs it. */
halay_status journal_write_summary(const journal *self, process_set *set, const logger *log);

#endif
