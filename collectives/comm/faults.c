/* How a process set breaks, and how the other ranks hear of it. Any thread may be here. */
#include "collectives/comm/internal.h"
#include "core/util.h"

#include <stdio.h>
#include <stdlib.h>

/* A peer that has not taken the notice by then is left to its own deadline. */
static const double notice_seconds = 1;

enum { NO_NOTICE = -1 };

bool set_is_broken(const process_set *set) { return set->whole->fault != HALAY_OK; }

halay_status set_repeat_fault(const process_set *set) {
  halay_status fault = set->whole->fault;
  return FAIL(fault, "%s", set->whole->fault_text);
}

void set_attach(process_set *set, const set_companion *companion) { set->companion = companion; }

void set_on_break(process_set *set, void (*listener)(void *self), void *self) {
  set->on_break = listener;
  set->listener = self;
}

/* MPI's own errors are ignored here, so that the first fault is the one reported. */
static void send_notices(process_set *set, halay_status status, int tag) {
  set->is_announced |= tag == TAG_FAULT;
  set->notice.status = (int32_t)status;
  snprintf(set->notice.text, sizeof set->notice.text, "on rank %d: %s", set->layout.rank,
           halay_last_error());
  /* After a missed deadline some peer is sure not to answer, and waiting would delay the report. */
  double deadline = tag == TAG_FAULT ? now_seconds() + notice_seconds : 0;
  for (int n = 0; set->comm != MPI_COMM_NULL && n < set->layout.size - 1; n++) {
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Isend(&set->notice, sizeof set->notice, MPI_BYTE, nth_peer(&set->layout, n), tag,
                         set->comm, &request);
    for (int done = 0; code == MPI_SUCCESS && !done && now_seconds() < deadline;)
      code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  }
}

static halay_status break_whole(process_set *set, halay_status status, int tag) {
  pthread_mutex_lock(&set->fault_lock);
  bool is_first = !set_is_broken(set);
  if (is_first && tag != NO_NOTICE) send_notices(set, status, tag);
  if (is_first) {
    snprintf(set->fault_text, sizeof set->fault_text, "%s",
             tag == TAG_FAULT ? set->notice.text : halay_last_error());
    set->fault = status;
  }
  pthread_mutex_unlock(&set->fault_lock);
  const set_companion *companion = set->companion;
  if (is_first && companion) companion->stop(companion->self, set_repeat_fault(set));
  if (is_first && set->on_break) set->on_break(set->listener);
  return set_repeat_fault(set);
}

halay_status set_break(process_set *set, halay_status status) {
  return break_whole(set->whole, status, NO_NOTICE);
}
halay_status set_break_at_deadline(process_set *set, halay_status status) {
  return break_whole(set->whole, status, TAG_MISSED_DEADLINE);
}
halay_status set_break_all(process_set *set, halay_status status) {
  return break_whole(set->whole, status, TAG_FAULT);
}

void set_announce_fault(process_set *set, halay_status status) {
  process_set *whole = set->whole;
  halay_status first = set_break_all(whole, status);
  pthread_mutex_lock(&whole->fault_lock);
  if (!whole->is_announced) send_notices(whole, first, TAG_FAULT);
  pthread_mutex_unlock(&whole->fault_lock);
}

static halay_status check_companion(process_set *set) {
  const set_companion *companion = set->companion;
  halay_status status = companion ? companion->check(companion->self) : HALAY_OK;
  return status == HALAY_OK ? status : set_break_all(set, status);
}

/* Returns the notice's status and sets the error text, if there is one. */
static halay_status take_notice(process_set *set, int tag) {
  int has_notice = 0;
  MPI_Status sender;
  fault_notice notice;
  if (MPI_Iprobe(MPI_ANY_SOURCE, tag, set->comm, &has_notice, &sender) != MPI_SUCCESS ||
      !has_notice ||
      MPI_Recv(&notice, sizeof notice, MPI_BYTE, sender.MPI_SOURCE, tag, set->comm,
               MPI_STATUS_IGNORE) != MPI_SUCCESS)
    return HALAY_OK;
  set->is_announced |= tag == TAG_FAULT;
  return FAIL((halay_status)notice.status, "%s", notice.text);
}

static halay_status listen_for(process_set *whole, int tag) {
  if (whole->comm == MPI_COMM_NULL) return HALAY_OK;
  pthread_mutex_lock(&whole->fault_lock);
  halay_status status = take_notice(whole, tag);
  pthread_mutex_unlock(&whole->fault_lock);
  return status == HALAY_OK ? status : set_break(whole, status);
}

halay_status set_listen_for_faults(process_set *set) {
  TRY(listen_for(set->whole, TAG_FAULT));
  return check_companion(set->whole);
}

halay_status set_listen_for_missed_deadlines(process_set *set) {
  return listen_for(set->whole, TAG_MISSED_DEADLINE);
}

halay_status set_check(process_set *set) {
  process_set *whole = set->whole;
  halay_status fault = whole->fault;
  if (fault != HALAY_OK)
    return FAIL(fault, "the context is broken by an earlier error: %s", whole->fault_text);
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized) return FAIL(HALAY_ERROR_ORDER, "MPI was finalized before halay_shutdown");
  return check_companion(whole);
}

void set_free(const process_set *set, void *memory) {
  if (!set_is_broken(set)) free(memory);
}

halay_status mpi_check(process_set *set, const char *what, int code) {
  if (code == MPI_SUCCESS) return HALAY_OK;
  char reason[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, reason, &length);
  halay_status status =
      FAIL(HALAY_ERROR_TRANSPORT, "%s: %s failed: %s", this_thread()->call, what, reason);
  return set_break_all(set, status);
}
