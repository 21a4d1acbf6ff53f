#include "collectives/comm/call_check.h"

#include "collectives/comm/internal.h"
#include "core/containers/hash.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const header *agreed_headers(const process_set *set) { return set->headers; }

bool agreed_checksums_match(const process_set *set) {
  for (int rank = 1; rank < set->layout.size; rank++)
    if (set->headers[rank].checksum != set->headers[0].checksum) return false;
  return true;
}

/* Gives all ranks the root's bytes, which must fit in set->text. */
static halay_status share(process_set *set, void *value, size_t bytes, int root) {
  memcpy(set->text, value, bytes);
  TRY(set_broadcast(set, set->text, bytes, root));
  memcpy(value, set->text, bytes);
  return HALAY_OK;
}

int first_active_rank(const process_set *set) {
  for (int rank = 0; rank < set->layout.size; rank++)
    if (!(set->headers[rank].flags & STANDS_BY)) return rank;
  return 0;
}

static halay_status check_calls(const process_set *set) {
  int leader = first_active_rank(set);
  const header *first = &set->headers[leader];
  for (int rank = 0; rank < set->layout.size; rank++) {
    const header *other = &set->headers[rank];
    if ((other->flags & STANDS_BY) && (first->flags & ADMITS_STAND_BYS)) continue;
    if (strcmp(first->call, other->call) != 0)
      return FAIL(HALAY_ERROR_MISMATCH, "rank %d is in %s while rank %d is in %s", leader,
                  first->call, rank, other->call);
    if (first->subject != other->subject)
      return FAIL(HALAY_ERROR_MISMATCH,
                  "%s: rank %d means optimizer %" PRIu32 " but rank %d means optimizer %" PRIu32
                  ", counting in the order they were created",
                  first->call, leader, first->subject, rank, other->subject);
  }
  return HALAY_OK;
}

/* Every rank reports the lowest failing rank's error, naming that rank if some did not fail. */
static halay_status check_statuses(process_set *set) {
  int failed = -1;
  bool unanimous = true;
  for (int rank = set->layout.size - 1; rank >= 0; rank--) {
    if (set->headers[rank].status != HALAY_OK) failed = rank;
    unanimous &= set->headers[rank].status == set->headers[0].status;
  }
  if (failed < 0) return HALAY_OK;
  halay_status status = (halay_status)set->headers[failed].status;
  snprintf(set->text, sizeof set->text, "%s", halay_last_error());
  TRY(set_broadcast(set, set->text, sizeof set->text, failed));
  if (unanimous) return FAIL(status, "%s", set->text);
  return FAIL(status, "on rank %d: %s", set_whole_rank(set, failed), set->text);
}

/* Streams rank 0's facts past rank `odd`, which tells everyone where its own first differ. */
static halay_status find_difference(process_set *set, const facts *mine, int odd,
                                    size_t *position) {
  size_t total = mine->bytes;
  TRY(share(set, &total, sizeof total, 0));
  *position = 0;
  for (size_t at = 0; at < total; at += sizeof set->text) {
    size_t piece = min_size(sizeof set->text, total - at);
    if (set->layout.rank == 0 && mine->text) memcpy(set->text, mine->text + at, piece);
    TRY(set_broadcast(set, set->text, piece, 0));
    while (*position >= at && *position < min_size(at + piece, mine->bytes) &&
           mine->text[*position] == set->text[*position - at])
      ++*position;
  }
  return share(set, position, sizeof *position, odd);
}

static halay_status check_digests(process_set *set, const proposal *mine, facts *described) {
  int odd = 1;
  while (odd < set->layout.size && set->headers[odd].digest == set->headers[0].digest) odd++;
  if (odd == set->layout.size) return HALAY_OK;

  if (mine->describe && mine->digest) mine->describe(mine->argument, described);
  size_t position = 0;
  TRY(find_difference(set, described, odd, &position));
  char sides[2][FACT_BYTES] = {"", ""};
  for (int side = 0; side < 2; side++) {
    snprintf(sides[side], FACT_BYTES, "%s", facts_at(described, position));
    TRY(share(set, sides[side], FACT_BYTES, side == 0 ? 0 : odd));
  }
  return FAIL(HALAY_ERROR_MISMATCH, "%s: rank 0 has %s, but rank %d has %s%s%s", mine->call,
              sides[0], odd, sides[1], mine->advice ? "; " : "", mine->advice ? mine->advice : "");
}

halay_status exchange_headers(process_set *set, const proposal *mine) {
  TRY(set_check(set));
  this_thread()->call = mine->call;
  header *own = &set->headers[set->layout.rank];
  *own = (header){.subject = mine->subject,
                  .digest = mine->digest,
                  .weight = mine->weight,
                  .flags = mine->flags,
                  .checksum = mine->checksum,
                  .status = (int32_t)mine->status};
  strncpy(own->call, mine->call, sizeof own->call - 1);

  facts described = {0};
  if (mine->describe && !mine->digest && mine->status == HALAY_OK && set->layout.size > 1) {
    mine->describe(mine->argument, &described);
    own->digest = hash_bytes(described.text, described.bytes, 0);
    if (described.out_of_memory) own->status = OUT_OF_MEMORY("comparing the ranks");
  }
  /* Describing may have read a GPU, and found it failed. */
  halay_status status = set_is_broken(set) ? set_check(set) : HALAY_OK;
  if (status == HALAY_OK) status = set_allgather(set, set->headers, sizeof *own);
  if (status == HALAY_OK) status = check_calls(set);
  if (status == HALAY_OK) status = check_statuses(set);
  if (status == HALAY_OK) status = check_digests(set, mine, &described);
  free(described.text);
  return status;
}

halay_status exchange_outcomes(process_set *set, halay_status mine) {
  if (set_is_broken(set) && mine != HALAY_OK) return mine;
  return exchange_headers(set, &(proposal){.call = this_thread()->call, .status = mine});
}
