/* A group of ranks that communicate, with a private MPI communicator. A context has one global
 * communicator, and a subset of it for each process set and host. setup.h creates them, and
 * exchange.h moves data over them. */
#pragma once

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
  TAG_FROM_PROXY,
  TAG_TO_PROXY,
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
  char name[55];
  bool is_blocked; /* the rank has been waiting for the operation, and nothing has moved */
} last_seen_op;

/* Tells a peer of a fault. It is so short that MPI sends it without waiting for the receiver. */
typedef struct fault_notice {
  int32_t status;
  char text[1020];
} fault_notice;

/* Ties NCCL to the communicator, so that a fault in either one stops both. */
typedef struct fault_hooks {
  halay_status (*check)(void *self); /* must be quick; a failure breaks the communicator */
  void (*stop)(void *self, halay_status fault); /* runs after the break, with the error text set */
  void *self;
} fault_hooks;

typedef struct communicator {
  comm_topology topology;
  mpi_communicator mpi;
  const settings *settings;
  struct communicator *global; /* points to itself, unless this is a subset */
  int *members;                /* a subset's global ranks; NULL in the global communicator */

  /* What MPI reads and writes lives here and not on a stack, to outlast a missed deadline. */
  mpi_communicator unready_mpi;
  mpi_request *requests; /* two request lists (exchange.h) */
  struct call_header *headers;
  char text[ERROR_TEXT_BYTES];

  /* Only the global communicator uses the remaining fields. The arrays are indexed by rank. */
  char (*host_names)[HOST_NAME_BYTES];
  last_seen_op *last_seen_ops;
  struct wait_report *wait_reports; /* guarded by fault_lock */
  double peers_checked_at;          /* guarded by fault_lock */
  bool has_seen_ended_peer;         /* guarded by fault_lock */
  double reports_received_at;       /* guarded by fault_lock */

  /* Any thread may find a fault. The first to take the lock writes `fault_text`, then `fault`. */
  pthread_mutex_t fault_lock;
  _Atomic halay_status fault;
  char fault_text[ERROR_TEXT_BYTES];
  fault_notice notice;
  bool is_announced;                /* some rank has told all the others of a fault */
  const fault_hooks *_Atomic hooks; /* may be NULL */
  void (*on_break)(void *listener); /* optional; called once, when the communicator breaks */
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

/* ---- A fault or a missed deadline breaks a context's communicators, all together and for good.
 * Later collective calls then fail at once, with the first error. Any thread may call these. */

bool comm_is_broken(const communicator *comm);
/* Returns the error that broke the communicator, and makes its text the thread's error text. */
halay_status comm_repeat_fault(const communicator *comm);
/* Fails if the communicator is broken, MPI is finalized, or the fault hooks report a failure. */
halay_status comm_check(communicator *comm);
/* Frees memory that an exchange has used, unless a broken exchange may still be using it. */
void comm_free_buffer(const communicator *comm, void *memory);

/* Each of these breaks the communicator with an error whose text is set, and returns the first
 * fault. They differ in whom they tell: comm_break tells no other rank, and comm_break_all tells
 * all. */
halay_status comm_break(communicator *comm, halay_status status);
halay_status comm_break_all(communicator *comm, halay_status status);
/* Only ranks in a wait with no deadline act on this, so that each of the other ranks still reports
 * what it was waiting for itself. */
halay_status comm_break_at_deadline(communicator *comm, halay_status status);
/* As comm_break_all, but also tells the other ranks of an earlier fault that they have not heard
 * of. */
void comm_announce_fault(communicator *comm, halay_status status);

/* Breaks the communicator if another rank has reported a fault, or the fault hooks report one. */
halay_status comm_poll_faults(communicator *comm);
/* For a wait with no deadline: breaks the communicator if another rank has missed a deadline. */
halay_status comm_poll_missed_deadlines(communicator *comm);
