#include "collectives/comm/communicator.h"

#include "collectives/mpi/lifetime.h"
#include "collectives/mpi/monitor.h"
#include "core/util.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_RANKS_WITHOUT_RELAYS = 8 };

bool comm_is_relayed(const communicator *comm) {
  return comm->topology.size > MAX_RANKS_WITHOUT_RELAYS;
}

int comm_global_rank(const communicator *comm, int rank) {
  return comm->members ? comm->members[rank] : rank;
}

const char *comm_host_name(const communicator *comm, int rank) {
  return comm->global->host_names[comm_global_rank(comm, rank)];
}

last_seen_op *comm_last_seen_op(communicator *comm, int rank) {
  return &comm->global->last_seen_ops[comm_global_rank(comm, rank)];
}

/* ---- Faults. */

/* A peer that has not received the notice within this time is left to its own deadline. */
static const double notice_seconds = 1;
static const double peer_check_seconds = 1;

enum { NO_NOTICE = -1 };

bool comm_is_broken(const communicator *comm) { return comm->global->fault != HALAY_OK; }

halay_status comm_repeat_fault(const communicator *comm) {
  halay_status fault = comm->global->fault;
  return FAIL(fault, "%s", comm->global->fault_text);
}

static void send_notices(communicator *comm, halay_status status, int tag) {
  comm->is_announced |= tag == TAG_FAULT;
  comm->notice.status = (int32_t)status;
  snprintf(comm->notice.text, sizeof comm->notice.text, "on rank %d: %s", comm->topology.rank,
           halay_last_error());
  /* After a missed deadline some peer is sure not to answer, and waiting would delay the report. */
  double deadline = tag == TAG_FAULT ? now_seconds() + notice_seconds : 0;
  for (int n = 0; comm->mpi.pointer && n < comm->topology.size - 1; n++)
    mpi_try_send(comm->mpi, &comm->notice, sizeof comm->notice, nth_peer(&comm->topology, n), tag,
                 deadline);
}

static halay_status break_global(communicator *comm, halay_status status, int tag) {
  pthread_mutex_lock(&comm->fault_lock);
  bool is_first = !comm_is_broken(comm);
  if (is_first && tag != NO_NOTICE) send_notices(comm, status, tag);
  if (is_first) {
    snprintf(comm->fault_text, sizeof comm->fault_text, "%s",
             tag == TAG_FAULT ? comm->notice.text : halay_last_error());
    comm->fault = status;
  }
  pthread_mutex_unlock(&comm->fault_lock);
  const fault_hooks *hooks = comm->hooks;
  if (is_first && hooks) hooks->stop(hooks->self, comm_repeat_fault(comm));
  if (is_first && comm->on_break) comm->on_break(comm->listener);
  return comm_repeat_fault(comm);
}

halay_status comm_break(communicator *comm, halay_status status) {
  return break_global(comm->global, status, NO_NOTICE);
}
halay_status comm_break_at_deadline(communicator *comm, halay_status status) {
  return break_global(comm->global, status, TAG_MISSED_DEADLINE);
}
halay_status comm_break_all(communicator *comm, halay_status status) {
  return break_global(comm->global, status, TAG_FAULT);
}

void comm_announce_fault(communicator *comm, halay_status status) {
  communicator *global = comm->global;
  halay_status first = comm_break_all(global, status);
  pthread_mutex_lock(&global->fault_lock);
  if (!global->is_announced) send_notices(global, first, TAG_FAULT);
  pthread_mutex_unlock(&global->fault_lock);
}

static halay_status check_fault_hooks(communicator *comm) {
  const fault_hooks *hooks = comm->hooks;
  halay_status status = hooks ? hooks->check(hooks->self) : HALAY_OK;
  return status == HALAY_OK ? status : comm_break_all(comm, status);
}

static halay_status poll_notices(communicator *global, int tag) {
  if (!global->mpi.pointer) return HALAY_OK;
  fault_notice notice;
  pthread_mutex_lock(&global->fault_lock);
  bool has_notice = mpi_try_receive(global->mpi, &notice, sizeof notice, tag) >= 0;
  global->is_announced |= has_notice && tag == TAG_FAULT;
  pthread_mutex_unlock(&global->fault_lock);
  if (!has_notice) return HALAY_OK;
  return comm_break(global, FAIL((halay_status)notice.status, "%s", notice.text));
}

/* MPI does not notice a process that ends, and there may be no launcher to end the job. A rank of
 * this host counts as lost only at a second check, so that a launcher can report it first. */
static halay_status check_for_lost_rank(communicator *global) {
  if (monitor_has_lost_rank()) return comm_break(global, monitor_check());
  pthread_mutex_lock(&global->fault_lock);
  int rank = -1;
  if (now_seconds() - global->peers_checked_at > peer_check_seconds) {
    global->peers_checked_at = now_seconds();
    int ended = topology_find_ended_rank(&global->topology);
    if (global->has_seen_ended_peer) rank = ended;
    global->has_seen_ended_peer = ended >= 0;
  }
  pthread_mutex_unlock(&global->fault_lock);
  if (rank < 0) return HALAY_OK;
  return comm_break_all(global, FAIL(HALAY_ERROR_TRANSPORT,
                                     "rank %d on %s has ended without halay_shutdown", rank,
                                     global->host_names[rank]));
}

halay_status comm_poll_faults(communicator *comm) {
  TRY(poll_notices(comm->global, TAG_FAULT));
  TRY(check_for_lost_rank(comm->global));
  return check_fault_hooks(comm->global);
}

halay_status comm_poll_missed_deadlines(communicator *comm) {
  return poll_notices(comm->global, TAG_MISSED_DEADLINE);
}

halay_status comm_check(communicator *comm) {
  communicator *global = comm->global;
  halay_status fault = global->fault;
  if (fault != HALAY_OK)
    return FAIL(fault, "the context is broken by an earlier error: %s", global->fault_text);
  if (mpi_is_finalized()) return FAIL(HALAY_ERROR_ORDER, "MPI was finalized before halay_shutdown");
  return check_fault_hooks(global);
}

void comm_free_buffer(const communicator *comm, void *memory) {
  if (!comm_is_broken(comm)) free(memory);
}
