/* Every exclusive call opens with a call check, in which the ranks exchange one header each. If the
 * ranks are in different calls, if one has failed, or if their arguments differ, all of them find
 * out here, before any data moves. */
#pragma once

#include "collectives/comm/exchange.h"
#include "collectives/comm/mismatch_details.h"

/* A rank in halay_join sets CALL_IS_JOINED, and is then no mismatch with a call that sets
 * CALL_ADMITS_JOINED. The lower 24 bits of the flags are for each call's own use. */
enum { CALL_IS_JOINED = 1 << 24, CALL_ADMITS_JOINED = 1 << 25 };

typedef struct call_check {
  const char *call;          /* the public function's name */
  uint32_t optimizer_number; /* 0 if the call concerns no optimizer */
  halay_status status; /* of this rank's own checks; a failure reaches every rank, with its text */

  /* `describe` lists what must be equal on all ranks, and the list's hash is compared. A caller on
   * a hot path gives its own `digest`, and `describe` is then called only to explain a mismatch. */
  void (*describe)(const void *argument, mismatch_details *out);
  const void *argument;
  uint64_t digest;
  const char *advice; /* added to the message about a mismatch */

  /* These fields may differ between ranks. The caller reads every rank's from call_headers. */
  union {
    double sample_weight; /* in a step's own check */
    uint64_t number;      /* in any other check, such as a count of bytes */
  };
  uint32_t flags, checksum;
} call_check;

/* The 64 bytes of a call_check that are sent. */
typedef struct call_header {
  char call[32];
  uint32_t optimizer_number, checksum;
  uint64_t digest;
  union {
    double sample_weight;
    uint64_t number;
  };
  uint32_t flags;
  int32_t status;
} call_header;

/* Use check_call and share_status instead. Those never turn this rank's failure into a success, and
 * say so inline, where the static analyzer can see it. */
halay_status exchange_headers(communicator *comm, const call_check *mine);
halay_status exchange_outcomes(communicator *comm, halay_status mine);

static inline halay_status first_failure(halay_status shared, halay_status mine) {
  return shared == HALAY_OK ? mine : shared;
}

/* Collective. Returns the same status on all ranks, unless the communicator breaks. */
static inline halay_status check_call(communicator *comm, const call_check *mine) {
  halay_status own = mine->status;
  return first_failure(exchange_headers(comm, mine), own);
}

/* A call check of the status alone, for a call's later phases: if one rank has failed, all fail. */
static inline halay_status share_status(communicator *comm, halay_status mine) {
  return first_failure(exchange_outcomes(comm, mine), mine);
}

/* These three read the latest call check. There is one header for each rank. */
const call_header *call_headers(const communicator *comm);
bool call_checksums_match(const communicator *comm);
/* The lowest rank that is not in halay_join. */
int first_active_rank(const communicator *comm);
