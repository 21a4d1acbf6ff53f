/* Waiting for other ranks. A long wait logs warnings, and at its deadline breaks the communicator.
 * The warnings and the error name the rank that is missing. */
#pragma once

#include "collectives/comm/communicator.h"

/* How the calling thread waits. */
typedef struct waiter {
  const char *call; /* what the thread is doing, for messages */
  /* Optional. Runs at every poll of a wait, for work that must go on while the thread waits. */
  void (*while_waiting)(void *argument);
  void *argument;
  bool is_background; /* Halay's own thread, which must not spin on the program's core */
  double cancel_checked_at;
  /* While this is set, waits for other ranks and for the disk warn but have no deadline. Another
   * rank's fault or missed deadline still ends them. The end of an exclusive call resets it. */
  bool has_no_deadline;
} waiter;

waiter *this_thread(void);

/* Set it to zeros when a wait begins, and again after any progress. */
typedef struct wait_clock {
  double last_tick, waited, reported_at;
  int warnings;
} wait_clock;

/* Returns the seconds waited so far, without any time that the process spent suspended. */
double wait_clock_tick(wait_clock *clock);

/* Spins, yields or sleeps, according to how long the wait has been. Fails if `comm` has broken. */
halay_status comm_back_off(communicator *comm, double waited);

enum { ANY_RANK = -1, OWN_GPU = -2, OWN_DISK = -3, OWN_SNAPSHOT = -4 };

/* Call this after each failed poll of a wait for `rank`, which may be one of the constants above.
 * It gives the warnings, enforces the deadline and backs off. */
halay_status comm_idle(communicator *comm, wait_clock *clock, int rank);

enum { MAX_RANKS_LISTED = 8 };

typedef struct stall {
  const char *what;
  double waited;
  int *warnings; /* how many have been given */
  int missing[MAX_RANKS_LISTED];
  int missing_count; /* at least 1, and may be more than are listed */
  bool should_warn;  /* false if another rank gives the same warning */
  bool has_deadline;
} stall;

/* Whether the wait is due for its next warning, or past its deadline. */
bool comm_is_overdue(const communicator *comm, const stall *wait);
/* Warns of an overdue wait, or breaks the communicator if the deadline has passed. */
halay_status comm_report_stall(communicator *comm, const stall *wait);
