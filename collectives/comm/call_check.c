#include "collectives/comm/call_check.h"

#include "core/containers/hash.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const call_header *call_headers(const communicator *comm) { return comm->headers; }

bool call_checksums_match(const communicator *comm) {
  for (int rank = 1; rank < comm->topology.size; rank++)
    if (comm->headers[rank].checksum != comm->headers[0].checksum) return false;
  return true;
}

/* Broadcasts through comm->text, because `value` may be on a stack. The bytes must fit there. */
static halay_status share(communicator *comm, void *value, size_t bytes, int root) {
  memcpy(comm->text, value, bytes);
  TRY(comm_broadcast(comm, comm->text, bytes, root));
  memcpy(value, comm->text, bytes);
  return HALAY_OK;
}

int first_active_rank(const communicator *comm) {
  for (int rank = 0; rank < comm->topology.size; rank++)
    if (!(comm->headers[rank].flags & CALL_IS_JOINED)) return rank;
  return 0;
}

static halay_status check_calls(const communicator *comm) {
  int leader = first_active_rank(comm);
  const call_header *first = &comm->headers[leader];
  for (int rank = 0; rank < comm->topology.size; rank++) {
    const call_header *other = &comm->headers[rank];
    if ((other->flags & CALL_IS_JOINED) && (first->flags & CALL_ADMITS_JOINED)) continue;
    if (strcmp(first->call, other->call) != 0)
      return FAIL(HALAY_ERROR_MISMATCH, "rank %d is in %s while rank %d is in %s", leader,
                  first->call, rank, other->call);
    if (first->optimizer_number != other->optimizer_number)
      return FAIL(HALAY_ERROR_MISMATCH,
                  "%s: rank %d means optimizer %" PRIu32 " but rank %d means optimizer %" PRIu32
                  ", counting in the order they were created",
                  first->call, leader, first->optimizer_number, rank, other->optimizer_number);
  }
  return HALAY_OK;
}

/* Every rank returns the error of the lowest rank that failed, and names it unless all failed
 * alike. */
static halay_status check_statuses(communicator *comm) {
  int failed = -1;
  bool unanimous = true;
  for (int rank = comm->topology.size - 1; rank >= 0; rank--) {
    if (comm->headers[rank].status != HALAY_OK) failed = rank;
    unanimous &= comm->headers[rank].status == comm->headers[0].status;
  }
  if (failed < 0) return HALAY_OK;
  halay_status status = (halay_status)comm->headers[failed].status;
  snprintf(comm->text, sizeof comm->text, "%s", halay_last_error());
  TRY(comm_broadcast(comm, comm->text, sizeof comm->text, failed));
  if (unanimous) return FAIL(status, "%s", comm->text);
  return FAIL(status, "on rank %d: %s", comm_global_rank(comm, failed), comm->text);
}

/* Broadcasts rank 0's details piece by piece. The `differing` rank then tells all ranks the first
 * byte at which its own details differ. */
static halay_status find_difference(communicator *comm, const mismatch_details *mine, int differing,
                                    size_t *position) {
  size_t total = mine->bytes;
  TRY(share(comm, &total, sizeof total, 0));
  *position = 0;
  for (size_t at = 0; at < total; at += sizeof comm->text) {
    size_t piece = min_size(sizeof comm->text, total - at);
    if (comm->topology.rank == 0 && mine->text) memcpy(comm->text, mine->text + at, piece);
    TRY(comm_broadcast(comm, comm->text, piece, 0));
    while (*position >= at && *position < min_size(at + piece, mine->bytes) &&
           mine->text[*position] == comm->text[*position - at])
      ++*position;
  }
  return share(comm, position, sizeof *position, differing);
}

static halay_status check_digests(communicator *comm, const call_check *mine,
                                  mismatch_details *described) {
  int differing = 1;
  while (differing < comm->topology.size &&
         comm->headers[differing].digest == comm->headers[0].digest)
    differing++;
  if (differing == comm->topology.size) return HALAY_OK;

  if (mine->describe && mine->digest) mine->describe(mine->argument, described);
  size_t position = 0;
  TRY(find_difference(comm, described, differing, &position));
  char sides[2][DETAIL_BYTES] = {"", ""};
  for (int side = 0; side < 2; side++) {
    snprintf(sides[side], DETAIL_BYTES, "%s", details_at(described, position));
    TRY(share(comm, sides[side], DETAIL_BYTES, side == 0 ? 0 : differing));
  }
  return FAIL(HALAY_ERROR_MISMATCH, "%s: rank 0 has %s, but rank %d has %s%s%s", mine->call,
              sides[0], differing, sides[1], mine->advice ? "; " : "",
              mine->advice ? mine->advice : "");
}

halay_status exchange_headers(communicator *comm, const call_check *mine) {
  TRY(comm_check(comm));
  this_thread()->call = mine->call;
  call_header *own = &comm->headers[comm->topology.rank];
  *own = (call_header){.optimizer_number = mine->optimizer_number,
                       .digest = mine->digest,
                       .number = mine->number,
                       .flags = mine->flags,
                       .checksum = mine->checksum,
                       .status = (int32_t)mine->status};
  strncpy(own->call, mine->call, sizeof own->call - 1);

  mismatch_details described = {0};
  if (mine->describe && !mine->digest && mine->status == HALAY_OK && comm->topology.size > 1) {
    mine->describe(mine->argument, &described);
    own->digest = hash_bytes(described.text, described.bytes, 0);
    if (described.out_of_memory) own->status = OUT_OF_MEMORY("comparing the ranks");
  }
  /* `describe` may have read from a GPU, and so have found a fault. */
  halay_status status = comm_is_broken(comm) ? comm_check(comm) : HALAY_OK;
  if (status == HALAY_OK) status = comm_allgather(comm, comm->headers, sizeof *own);
  if (status == HALAY_OK) status = check_calls(comm);
  if (status == HALAY_OK) status = check_statuses(comm);
  if (status == HALAY_OK) status = check_digests(comm, mine, &described);
  free(described.text);
  return status;
}

halay_status exchange_outcomes(communicator *comm, halay_status mine) {
  if (comm_is_broken(comm) && mine != HALAY_OK) return mine;
  return exchange_headers(comm, &(call_check){.call = this_thread()->call, .status = mine});
}
