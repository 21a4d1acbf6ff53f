/* The ranks that work together, and the small blocking exchanges between them. A wait has a
 * deadline, unless waiting.h waives it. A fault or a missed deadline breaks the set for good. */
#ifndef HALAY_COLLECTIVES_COMM_COMMUNICATOR_H
#define HALAY_COLLECTIVES_COMM_COMMUNICATOR_H

#include "core/settings.h"
#include "core/status.h"

#include <stdint.h>

typedef struct communicator communicator;

typedef struct comm_topology {
  int rank, size, local_rank, local_size, host_count;
  int core_share;         /* this rank's part of the cores that it may use */
  bool is_oversubscribed; /* that part is less than a core, so spinning would starve a peer */

  /* Hosts are numbered in the order of their first ranks. */
  int *hosts;       /* for each rank */
  int *local_ranks; /* likewise */
  int *by_host; /* the ranks of host h are by_host[host_starts[h]] up to the next host's start */
  int *host_starts;
  /* Each host owns an equal part of a sum, and divides it among its ranks, since that needs the
   * least traffic. Rank r's part is from shares[r] to shares[r + 1], of 1. */
  double *shares;
} comm_topology;

/* Collective. Reads `mpi_comm` and `ranks`. The layout has only rank and size until
 * comm_discover_topology, which is collective too. */
halay_status comm_create(const halay_options *given, const settings *chosen, communicator **comm);
halay_status comm_discover_topology(communicator *comm);
/* Collective over `parent`, straight after an agreement. `members` are its ranks, in order; the
 * result is NULL on the others. A subset breaks with the whole. */
halay_status comm_create_subset(communicator *parent, const int *members, int count,
                                communicator **subset);
/* Likewise. Each rank gets the subset that is on its own host. */
halay_status comm_create_for_host(communicator *comm, communicator **subset);
/* Collective. A broken set is left allocated, because MPI may still write to it. */
void comm_destroy(communicator *comm);

const comm_topology *comm_topology_of(const communicator *comm);

static inline int host_size(const comm_topology *topology, int host) {
  return topology->host_starts[host + 1] - topology->host_starts[host];
}

/* On few ranks each speaks to every other. On more, what all must hear is relayed: in stage k, each
 * rank passes on what it has to the rank 2^k after it. */
bool comm_is_relayed(const communicator *comm);

bool comm_is_global(const communicator *comm);
/* The same rank as the user knows it: in the whole set. */
int comm_global_rank(const communicator *comm, int rank);
const char *comm_host_name(const communicator *comm, int rank);
/* Whether MPI lets a thread of Halay's own call it. */
bool mpi_allows_threads(void);

bool comm_is_broken(const communicator *comm);
/* For a broken set: that error, as it first was. */
halay_status comm_repeat_fault(const communicator *comm);
/* Repeats the error that broke the set, if one did. */
halay_status comm_check(communicator *comm);
/* Breaks the set with a fault of this rank's, whose text is set, and tells the other ranks. */
halay_status comm_break_all(communicator *comm, halay_status status);
/* As comm_break_all, but also tells the other ranks of an earlier fault that they have not heard.
 */
void comm_announce_fault(communicator *comm, halay_status status);

/* A second way that the ranks communicate, whose fate is tied to the set's. */
typedef struct fault_hooks {
  halay_status (*check)(void *self);            /* quick; a failure breaks the set */
  void (*stop)(void *self, halay_status fault); /* the set has broken; the error text is set */
  void *self;
} fault_hooks;

/* The companion is not copied. NULL detaches it. */
void comm_set_fault_hooks(communicator *comm, const fault_hooks *hooks);
/* `listener` is told, once, when the set breaks. */
void comm_on_break(communicator *comm, void (*listener)(void *self), void *self);
/* Breaks the set if its companion has failed or another rank has sent word of a fault. */
halay_status comm_poll_faults(communicator *comm);
/* For a wait with no deadline: breaks the set if another rank has missed one. */
halay_status comm_poll_missed_deadlines(communicator *comm);
/* Frees memory that an exchange has used, unless a broken one may still be using it. */
void comm_free_buffer(const communicator *comm, void *memory);

/* In place, on host memory. Rank r gives bytes cuts[r] to cuts[r + 1], fewer than 2 GiB. */
halay_status comm_allgather_ragged(communicator *comm, void *buffer, const size_t *cuts);
halay_status comm_allgather(communicator *comm, void *buffer, size_t bytes_each);
/* What goes to one rank, and comes from it. */
typedef struct sendrecv {
  const void *from;
  size_t from_bytes;
  void *to;
  size_t to_bytes;
} sendrecv;

/* At most `most` bytes of each half, from byte `at` on. */
sendrecv sendrecv_piece(sendrecv whole, size_t at, size_t most);

/* Takes one for each rank, and passes over this rank's own. */
halay_status comm_exchange(communicator *comm, const sendrecv *sendrecvs);
halay_status comm_broadcast(communicator *comm, void *buffer, size_t bytes, int root);
/* Bitwise or. */
halay_status comm_merge_bits(communicator *comm, uint8_t *bits, size_t bytes);

#endif
