/* How a process set breaks, and how the other ranks hear of it. */
#include "collectives/mpi_set.h"
#include "core/util.h"

#include <stdio.h>
#include <stdlib.h>

/* A peer that has not taken the notice by then is left to its own deadline. */
static const double notice_seconds = 1;

bool set_is_broken(const process_set *set) { return set->fault != HALAY_OK; }

void set_attach(process_set *set, set_companion companion) { set->companion = companion; }
void set_name_call(process_set *set, const char *call) { set->call = call; }

halay_status set_break(process_set *set, halay_status status) {
  set->fault = status;
  snprintf(set->fault_text, sizeof set->fault_text, "%s", halay_last_error());
  if (set->companion.stop) set->companion.stop(set->companion.self);
  return status;
}

/* MPI's own errors are ignored here, so that the first fault is the one reported. */
static void send_notices(process_set *set) {
  double deadline = now_seconds() + notice_seconds;
  for (int n = 0; n < set->layout.size - 1; n++) {
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Isend(&set->notice, sizeof set->notice, MPI_BYTE, nth_peer(&set->layout, n),
                         TAG_FAULT, set->comm, &request);
    for (int done = 0; code == MPI_SUCCESS && !done && now_seconds() < deadline;)
      code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  }
}

halay_status set_break_all(process_set *set, halay_status status) {
  if (set_is_broken(set)) return status;
  set->notice.status = (int32_t)status;
  snprintf(set->notice.text, sizeof set->notice.text, "on rank %d: %s", set->layout.rank,
           halay_last_error());
  send_notices(set);
  return set_break(set, FAIL(status, "%s", set->notice.text));
}

static halay_status check_companion(process_set *set) {
  halay_status status = set->companion.check ? set->companion.check(set->companion.self) : HALAY_OK;
  return status == HALAY_OK ? status : set_break_all(set, status);
}

halay_status set_listen_for_faults(process_set *set) {
  if (!set->companion.check) return HALAY_OK;
  int has_notice = 0;
  MPI_Status sender;
  TRY_MPI(set, MPI_Iprobe, MPI_ANY_SOURCE, TAG_FAULT, set->comm, &has_notice, &sender);
  if (!has_notice) return check_companion(set);
  TRY_MPI(set, MPI_Recv, &set->notice, sizeof set->notice, MPI_BYTE, sender.MPI_SOURCE, TAG_FAULT,
          set->comm, MPI_STATUS_IGNORE);
  return set_break(set, FAIL((halay_status)set->notice.status, "%s", set->notice.text));
}

halay_status set_check(process_set *set) {
  if (set_is_broken(set))
    return FAIL(set->fault, "the context is broken by an earlier error: %s", set->fault_text);
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized) return FAIL(HALAY_ERROR_ORDER, "MPI was finalized before halay_shutdown");
  return check_companion(set);
}

void set_free(const process_set *set, void *memory) {
  if (!set_is_broken(set)) free(memory);
}

halay_status mpi_check(process_set *set, const char *what, int code) {
  if (code == MPI_SUCCESS) return HALAY_OK;
  char reason[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, reason, &length);
  return set_break(set, FAIL(HALAY_ERROR_TRANSPORT, "%s: %s failed on rank %d: %s", set->call, what,
                             set->layout.rank, reason));
}
