/* Every collective call opens with the same small exchange, the header. Ranks that are in different
 * calls, that have failed, or that mean different things all find out here, before data moves. */
#ifndef HALAY_COLLECTIVES_COMM_CALL_CHECK_H
#define HALAY_COLLECTIVES_COMM_CALL_CHECK_H

#include "collectives/comm/communicator.h"
#include "collectives/comm/mismatch_details.h"

typedef struct call_header {
  char call[32];
  uint32_t optimizer_number;
  uint32_t replica_checksum;
  uint64_t digest;
  union {
    double sample_weight;
    uint64_t number;
  };
  uint32_t flags;
  int32_t status;
} call_header;

/* A header that stands by is no mismatch with headers that admit it. The other flags are free. */
enum { CALL_IS_JOINED = 1 << 16, CALL_ADMITS_JOINED = 1 << 17 };

typedef struct call_check {
  const char *call;          /* the public function */
  uint32_t optimizer_number; /* the number of the optimizer it concerns; 0 for none */
  halay_status status; /* this rank's own checks; a failure reaches every rank, with its text */

  /* What must be equal on all ranks. A caller in a hurry hashes it itself into `digest`; the facts
   * are then written only to explain a difference. */
  void (*describe)(const void *argument, mismatch_details *out);
  const void *argument;
  uint64_t digest;
  const char *advice; /* added to the message about a difference */

  /* These may differ, and are read from call_headers. */
  union {
    double sample_weight;
    uint64_t number;
  };
  uint32_t flags;
  uint32_t replica_checksum;
} call_check;

halay_status exchange_headers(communicator *comm, const call_check *mine);
halay_status exchange_outcomes(communicator *comm, halay_status mine);

/* The exchanges never turn this rank's failure into a success. Saying so inline lets the static
 * analyzer rely on it. */
static inline halay_status first_failure(halay_status shared, halay_status mine) {
  return shared == HALAY_OK ? mine : shared;
}

/* Returns the same status on all ranks, unless the set breaks. */
static inline halay_status check_call(communicator *comm, const call_check *mine) {
  halay_status own = mine->status;
  return first_failure(exchange_headers(comm, mine), own);
}

/* Shares how a later phase of the same call went on each rank. */
static inline halay_status share_status(communicator *comm, halay_status mine) {
  return first_failure(exchange_outcomes(comm, mine), mine);
}

/* In the latest agreement, the lowest rank that did not stand by. */
int first_active_rank(const communicator *comm);

/* One per rank, from the latest agreement. */
const call_header *call_headers(const communicator *comm);
bool call_checksums_match(const communicator *comm);

#endif
