#include "launch/supervisor/mpi_start.h"

#include <stdio.h>
#include <stdlib.h>

/* A rank that has exited may have called MPI_Init without Halay. The other ranks'
 * MSG_RANK_HAS_STARTED_MPI then comes within this time. */
static const double exited_rank_seconds = 1;

void mpi_start_note(attempt *self, const message *msg) {
  mpi_start *start = &self->mpi_start;
  start->is_done |= msg->kind == MSG_RANK_HAS_STARTED_MPI;
  self->rank_states[msg->number].has_called_init = true;
  if (start->is_under_way || start->is_done) return;
  char *rest = NULL;
  *start = (mpi_start){.is_under_way = true, .began_at = self->job->seconds};
  start->warning_seconds = strtod(msg->text, &rest);
  start->timeout_seconds = strtod(rest, NULL);
}

/* Returns a rank that has not called halay_init, or -1. One that has exited comes first. */
static int find_late_rank(const attempt *self) {
  int late = -1;
  for (int rank = 0; rank < self->ranks; rank++) {
    const rank_state *state = &self->rank_states[rank];
    if (state->has_called_init || !state->host) continue;
    if (state->has_exited) return rank;
    if (late < 0) late = rank;
  }
  return late;
}

void mpi_start_fail_if_rank_exited(attempt *self) {
  if (!self->mpi_start.is_under_way || self->mpi_start.is_done) return;
  int late = find_late_rank(self);
  if (late >= 0 && self->rank_states[late].has_exited)
    attempt_fail(self, EXIT_FAILURE,
                 "rank %d on %s has exited without calling halay_init, where the other ranks wait "
                 "for it",
                 late, self->rank_states[late].host->spec.name);
}

void mpi_start_check(attempt *self) {
  mpi_start *start = &self->mpi_start;
  if (!start->is_under_way || start->is_done || self->has_failed) return;
  double waited = self->job->seconds - start->began_at;
  int late = find_late_rank(self);
  const rank_state *state = late < 0 ? NULL : &self->rank_states[late];
  char awaited[HOST_NAME_BYTES + 64] = "MPI to connect the ranks";
  if (state) snprintf(awaited, sizeof awaited, "rank %d on %s", late, state->host->spec.name);
  if (state && state->has_exited && waited > exited_rank_seconds &&
      self->job->seconds - state->exited_at > exited_rank_seconds)
    mpi_start_fail_if_rank_exited(self);
  else if (waited > start->timeout_seconds)
    attempt_fail(self, EXIT_FAILURE,
                 "halay_init has waited %g s for %s; the limit is HALAY_TIMEOUT_SECONDS",
                 start->timeout_seconds, awaited);
  else if (waited > start->warning_seconds * (start->warnings + 1))
    output_message(&self->job->output, "halay_init has waited %g s for %s",
                   start->warning_seconds * ++start->warnings, awaited);
}
