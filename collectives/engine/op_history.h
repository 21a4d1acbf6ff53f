/* What a rank remembers of its own run: its last operations, and where its time went. */
#ifndef HALAY_COLLECTIVES_ENGINE_OP_HISTORY_H
#define HALAY_COLLECTIVES_ENGINE_OP_HISTORY_H

#include "collectives/comm/waiting.h"

enum { RING_LENGTH = 16 };

typedef struct op_history {
  struct {
    int kind;
    last_seen_op what;
  } ring[RING_LENGTH];
  size_t count; /* of all that were ever noted */

  double began_at;
  double blocked_seconds; /* the program's threads, for an operation or a turn */
  double waiting_seconds; /* the part of that with nothing to do */
  double exclusive_call_seconds;
  double communication_seconds; /* any thread, running operations and turns */
} op_history;

void op_history_note(op_history *self, int kind, const char *name, int64_t step);
void op_history_write_ring(const op_history *self, int rank, const logger *log);

/* Collective. Rank 0 logs it. */
halay_status op_history_write_summary(const op_history *self, communicator *comm,
                                      const logger *log);

#endif
