/* Finds the rank that is really late. With relays or across hosts, a rank may wait for a peer that
 * is itself only waiting. So a rank in a long wait keeps reporting the straggler at the end of its
 * chain, both to the ranks that it relays to and to any rank that asks. */
#pragma once

#include "collectives/comm/communicator.h"

/* What this rank knows of one peer. */
typedef struct wait_report {
  double received_at;
  int32_t straggler;        /* the rank that the peer last reported */
  bool wants_report;        /* the peer has had no answer yet */
  bool is_report_requested; /* this rank has asked the peer, and has had no answer yet */
  int32_t rank_to_send;     /* the peer's own number, a send buffer that MPI may read at any time */
} wait_report;

/* If waits can be chained, a rank that waits for `rank` sends a report every so many seconds. */
bool comm_has_chained_waits(const communicator *comm);
double comm_wait_report_seconds(const communicator *comm);
void comm_send_wait_report(communicator *comm, int rank);

void comm_receive_wait_reports(communicator *comm);
/* Returns the global rank at the end of the chain of waits that starts at `rank`. */
int comm_find_straggler(communicator *comm, int rank);
