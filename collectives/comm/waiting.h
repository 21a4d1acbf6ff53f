/* Waiting for other ranks: a warning, then a deadline, and both say who is missing. */
#ifndef HALAY_COLLECTIVES_COMM_WAITING_H
#define HALAY_COLLECTIVES_COMM_WAITING_H

#include "collectives/comm/communicator.h"

/* What the calling thread is in the middle of. */
typedef struct waiter {
  const char *call; /* for messages */
  /* Optional. Runs in each turn of a wait, for what must not stand still meanwhile. */
  void (*while_waiting)(void *argument);
  void *argument;
  bool is_background;       /* a thread of Halay's, which must leave the core to the program */
  double cancel_checked_at; /* whether to cancel */
  /* While this is set, the thread's waits for other ranks and for its disk warn but have no
   * deadline. Another rank's fault or missed deadline still ends them. The end of a turn resets it.
   */
  bool has_no_deadline;
} waiter;

waiter *this_thread(void);

/* The latest that a rank is known to have begun. */
typedef struct last_seen_op {
  int64_t step;
  char name[56];
} last_seen_op;

last_seen_op *comm_last_seen_op(communicator *comm, int rank);

/* All zeros as a wait begins, and again after any progress. */
typedef struct wait_clock {
  double last_tick, waited, reported_at;
  int warnings;
} wait_clock;

/* The seconds waited so far, without any that the process spent suspended. */
double wait_clock_tick(wait_clock *clock);

/* Spins, yields or sleeps, the longer the wait has been. Fails if the set has broken. */
halay_status comm_back_off(communicator *comm, double waited);

enum { ANY_RANK = -1, OWN_GPU = -2, OWN_DISK = -3 };

/* One turn of a wait for `rank`, which may be one of those. */
halay_status comm_idle(communicator *comm, wait_clock *clock, int rank);

typedef struct stall {
  const char *what;
  double waited;
  int *warnings; /* given so far */
  const int *missing;
  int missing_count; /* from 1 */
  bool should_warn;  /* otherwise another rank gives the warning */
  bool has_deadline;
} stall;

/* In blame.c. If waits are chained, one for `rank` passes the blame every so many seconds. */
bool comm_has_chained_waits(const communicator *comm);
void comm_send_wait_report(communicator *comm, int rank);
double comm_wait_report_seconds(const communicator *comm);

bool comm_is_overdue(const communicator *comm, const stall *wait);
/* For a wait that is overdue: warns, or at the deadline breaks the set. */
halay_status comm_report_stall(communicator *comm, const stall *wait);

#endif
