/* The inside of a process set, for the code that speaks MPI. */
#ifndef HALAY_COLLECTIVES_COMM_INTERNAL_H
#define HALAY_COLLECTIVES_COMM_INTERNAL_H

#include "collectives/comm/waiting.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

/* Messages of one tag match in the order they were posted, which is the same on all ranks. Two
 * transports can share a pass but post at different moments, so each has its own. */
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
  TAG_FIRST_TEXT_GATHER /* and all after it */
};

/* Short enough that MPI sends it without waiting for the receiver. */
typedef struct fault_notice {
  int32_t status;
  char text[1020];
} fault_notice;

enum { HOST_NAME_BYTES = 64 };

/* Whom a rank last said that it was waiting for. */
typedef struct wait_report {
  double received_at;
  int32_t straggler;
  bool wants_report, is_report_requested; /* whom the other waits for, with no answer yet */
  int32_t rank_to_send; /* what is sent to blame this rank, which MPI may read at any later time */
} wait_report;

struct communicator {
  comm_topology topology;
  MPI_Comm mpi_comm;
  communicator *global; /* itself, unless this is a subset */
  int *members;         /* NULL for the whole */

  /* What MPI reads and writes lives here and not on a stack, to outlast a missed deadline. */
  MPI_Request *requests, *more_requests; /* batches, see below */
  struct call_header *headers;
  char text[ERROR_TEXT_BYTES];

  /* The rest is used only in the whole set. */
  const settings *settings;
  char (*host_names)[HOST_NAME_BYTES];
  last_seen_op *last_seen_ops;
  wait_report *wait_reports;  /* for each rank; under the fault lock */
  double reports_received_at; /* for hearsay; likewise */

  /* Any thread may find a fault. The first to take the lock writes the text, then the status. */
  pthread_mutex_t fault_lock;
  _Atomic halay_status fault;
  char fault_text[ERROR_TEXT_BYTES];
  fault_notice notice;
  bool is_announced; /* by this rank or another */
  const fault_hooks *_Atomic hooks;
  void (*on_break)(void *listener);
  void *listener;
};

/* In blame.c. The first takes in what others have said. The second gives the rank at the end of the
 * chain, in the whole set. */
void comm_receive_wait_reports(communicator *comm);
int comm_find_straggler(communicator *comm, int rank);

/* Takes the status of an error whose text is set. */
halay_status comm_break(communicator *comm, halay_status status);
/* Likewise, for a missed deadline. Only ranks in a wait with no deadline hear of it, so that each
 * of the others still reports what it was waiting for itself. */
halay_status comm_break_at_deadline(communicator *comm, halay_status status);

/* Breaks the set unless `code`, which `what` returned, is MPI_SUCCESS. */
halay_status mpi_check(communicator *comm, const char *what, int code);
#define TRY_MPI(comm, function, ...) TRY(mpi_check(comm, #function, function(__VA_ARGS__)))

/* Waits for a request that involves every rank. */
halay_status mpi_wait(communicator *comm, MPI_Request *request);

/* A batch is a receive and a send for each rank. NULL if memory is short; freed by free(). */
MPI_Request *batch_create(const communicator *comm);

/* Posts both halves of an exchange with `peer`. An empty half is left out, on both sides. */
halay_status batch_post(communicator *comm, MPI_Request *batch, int peer, int tag, void *receive,
                        size_t receive_bytes, const void *send, size_t send_bytes);

/* Sets `pending` to a rank whose part is not done, or to -1. */
halay_status batch_test(communicator *comm, MPI_Request *batch, int *pending);

/* Going round from the next rank keeps all ranks from turning to the same one at once. */
static inline int nth_peer(const comm_topology *topology, int n) {
  return (topology->rank + 1 + n) % topology->size;
}

static inline int rank_after(const comm_topology *topology, int rank, int gap) {
  return (rank + gap + topology->size) % topology->size;
}

/* How many ranks' parts, from the sender's backward, go on in the stage that spans `gap` ranks. */
static inline int relayed_parts(const comm_topology *topology, int gap) {
  return gap < topology->size - gap ? gap : topology->size - gap;
}

#endif
