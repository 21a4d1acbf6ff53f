#include "collectives/comm/wait_reports.h"

#include "core/util.h"

#include <math.h>

/* A report is trusted for this many reporting intervals. */
enum { REPORT_LIFETIME_INTERVALS = 4 };

static const int32_t report_request = -1;

/* A rank that waits within its host may hold up a rank of another host. */
bool comm_has_chained_waits(const communicator *comm) {
  return comm_is_relayed(comm) || comm->global->topology.host_count > 1;
}

/* The interval is short enough for a report to pass every relay stage before the first warning. */
double comm_wait_report_seconds(const communicator *comm) {
  const timeouts *limits = &comm->settings->timeouts;
  return fmax(fmin(limits->warning_seconds, limits->timeout_seconds) / 16, 0.05);
}

static bool is_recent(const communicator *comm, double time) {
  return now_seconds() - time < REPORT_LIFETIME_INTERVALS * comm_wait_report_seconds(comm);
}

void comm_receive_wait_reports(communicator *comm) {
  communicator *global = comm->global;
  if (!global->mpi.pointer || !global->wait_reports) return;
  pthread_mutex_lock(&global->fault_lock);
  int32_t straggler = 0;
  /* A report that has lain unread for long may be about an earlier wait. */
  bool are_fresh = is_recent(comm, global->reports_received_at);
  global->reports_received_at = now_seconds();
  for (int sender = 0; (sender = mpi_try_receive(global->mpi, &straggler, sizeof straggler,
                                                 TAG_WAIT_REPORT)) >= 0;) {
    wait_report *report = &global->wait_reports[sender];
    report->wants_report |= straggler == report_request;
    if (straggler < 0 || straggler >= global->topology.size) continue;
    report->straggler = straggler;
    report->received_at = are_fresh ? now_seconds() : 0;
    report->is_report_requested = false;
  }
  pthread_mutex_unlock(&global->fault_lock);
}

int comm_find_straggler(communicator *comm, int rank) {
  communicator *global = comm->global;
  int straggler = comm_global_rank(comm, rank);
  if (!comm_has_chained_waits(comm)) return straggler;
  comm_receive_wait_reports(comm);
  pthread_mutex_lock(&global->fault_lock);
  const wait_report *report = &global->wait_reports[straggler];
  if (is_recent(comm, report->received_at)) straggler = report->straggler;
  pthread_mutex_unlock(&global->fault_lock);
  return straggler;
}

/* A straggler is not told about itself. */
static void send_report(const communicator *global, const int32_t *report, int peer) {
  if (*report != peer) mpi_try_send(global->mpi, report, sizeof *report, peer, TAG_WAIT_REPORT, 0);
}

void comm_send_wait_report(communicator *comm, int rank) {
  communicator *global = comm->global;
  wait_report *reports = global->wait_reports;
  int straggler = comm_find_straggler(comm, rank);
  int awaited = comm_global_rank(comm, rank);
  pthread_mutex_lock(&global->fault_lock);
  int32_t *number = &reports[straggler].rank_to_send;
  /* MPI may be reading this buffer, so it is written only once. */
  if (*number != straggler) *number = straggler;
  for (int gap = 1; gap < comm->topology.size; gap *= 2) {
    int peer = comm_global_rank(comm, rank_after(&comm->topology, comm->topology.rank, gap));
    reports[peer].wants_report = true;
  }
  for (int peer = 0; peer < global->topology.size; peer++) {
    if (!reports[peer].wants_report) continue;
    send_report(global, number, peer);
    reports[peer].wants_report = peer == straggler;
  }
  if (!reports[awaited].is_report_requested) send_report(global, &report_request, awaited);
  reports[awaited].is_report_requested = true;
  pthread_mutex_unlock(&global->fault_lock);
}
