/* A rank's last operations, which are logged after a fault, and the times for the summary. */
#pragma once

#include "collectives/comm/communicator.h"

enum { RING_LENGTH = 16, RING_TEXT_BYTES = RING_LENGTH * 128 };

typedef struct op_history {
  struct {
    int kind;
    last_seen_op what;
  } ring[RING_LENGTH];
  size_t count; /* of all operations ever noted */

  double began_at;
  double blocked_seconds; /* that the program's threads spent in engine_wait */
  double waiting_seconds; /* the part of blocked_seconds with nothing to do */
  double exclusive_call_seconds;
  double communication_seconds; /* that any thread spent running operations and exclusive calls */
} op_history;

void op_history_note(op_history *self, int kind, const char *name, int64_t step);
/* Appends the operations in the ring to `text`, oldest first. */
void op_history_describe_ring(const op_history *self, char text[RING_TEXT_BYTES]);

/* Collective. Rank 0 logs the summary. */
halay_status op_history_write_summary(const op_history *self, communicator *comm,
                                      const logger *log);
