/* A group of ranks that communicate, with a private MPI communicator. A context has one global
 * communicator, and a subset of it for each process set and host. setup.h creates them, exchange.h
 * moves data over them, and faults.h says how they break. */
#ifndef HALAY_COLLECTIVES_COMM_COMMUNICATOR_H
#define HALAY_COLLECTIVES_COMM_COMMUNICATOR_H

#include "collectives/comm/topology.h"
#include "core/settings.h"

#include <pthread.h>
#include <stdatomic.h>

/* Messages of one tag match in the order they were posted, which is the same on all ranks. Two host
 * transports can work in one pass but post at different moments, so each has tags of its own. */
enum {
  TAG_CONTROL,
  TAG_REDUCE_SCATTER,
  TAG_ALLGATHER,
  TAG_HIERARCHICAL_REDUCE_SCATTER,
  TAG_HIERARCHICAL_ALLGATHER,
  TAG_FAULT,
  TAG_MISSED_DEADLINE,
  TAG_ROUND,
  TAG_ROUND_REST,
  TAG_WAIT_REPORT,
  TAG_FIRST_TEXT_GATHER /* text gathers use this tag and all greater ones */
};

enum { HOST_NAME_BYTES = 64 };

/* The latest operation that a rank is known to have submitted, for messages about stalls. */
typedef struct last_seen_op {
  int64_t step;
  char name[56];
} last_seen_op;

/* Tells a peer of a fault. It is so short that MPI sends it without waiting for the receiver. */
typedef struct fault_notice {
  int32_t status;
  char text[1020];
} fault_notice;

typedef struct communicator {
  comm_topology topology;
  mpi_communicator mpi;
  struct communicator *global; /* points to itself, unless this is a subset */
  int *members;                /* a subset's global ranks; NULL in the global communicator */

  /* What MPI reads and writes lives here and not on a stack, to outlast a missed deadline. */
  mpi_communicator unready_mpi;
  mpi_request *requests, *more_requests; /* two batches (exchange.h) */
  struct call_header *headers;
  char text[ERROR_TEXT_BYTES];

  /* Only the global communicator uses the remaining fields. The arrays are indexed by rank. */
  const settings *settings;
  char (*host_names)[HOST_NAME_BYTES];
  last_seen_op *last_seen_ops;
  struct wait_report *wait_reports; /* guarded by fault_lock */
  double reports_received_at;       /* guarded by fault_lock */

  /* Any thread may find a fault. The first to take the lock writes `fault_text`, then `fault`. */
  pthread_mutex_t fault_lock;
  _Atomic halay_status fault;
  char fault_text[ERROR_TEXT_BYTES];
  fault_notice notice;
  bool is_announced; /* some rank has told all the others of a fault */
  const struct fault_hooks *_Atomic hooks;
  void (*on_break)(void *listener);
  void *listener;
} communicator;

static inline const comm_topology *comm_topology_of(const communicator *comm) {
  return &comm->topology;
}
static inline bool comm_is_global(const communicator *comm) { return comm == comm->global; }

/* Converts a rank of `comm` to the global rank, which is the one that the user knows. */
int comm_global_rank(const communicator *comm, int rank);
const char *comm_host_name(const communicator *comm, int rank);
last_seen_op *comm_last_seen_op(communicator *comm, int rank);

/* On few ranks, each rank sends straight to every other. On more, an allgather is relayed (Bruck's
 * algorithm): in stage k, each rank passes on what it has to the rank `gap` = 2^k after it. */
bool comm_is_relayed(const communicator *comm);
/* How many ranks' parts a rank passes on in that stage, counting backward from its own. */
static inline int relayed_parts(const comm_topology *topology, int gap) {
  return gap < topology->size - gap ? gap : topology->size - gap;
}

#endif
