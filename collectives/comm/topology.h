/* Where a communicator's ranks are: their hosts, and this rank's share of its host's cores. */
#pragma once

#include "collectives/mpi/wrappers.h"

typedef struct comm_topology {
  int rank, size, local_rank, local_size, host_count;
  int core_share;         /* how many of its host's cores this rank may count on; at least 1 */
  bool is_oversubscribed; /* this rank has less than a core, so spinning would starve a peer */

  /* Hosts are numbered in the order of their first ranks. */
  int *hosts, *local_ranks;   /* indexed by rank */
  int *by_host, *host_starts; /* the ranks sorted by host, and where each host begins in them */
  /* Rank r owns the fraction of a sum from shares[r] to shares[r + 1]. Each host owns an equal part
   * and divides it among its ranks, because that needs the least traffic between hosts. */
  double *shares;
  int *pids; /* indexed by local rank; 0 for a process that this one cannot see */
  struct local_peer *local_peers; /* scratch for topology_discover */
} comm_topology;

/* Local. Needs `size`. After a failure too, the topology is ready for topology_free. */
halay_status topology_allocate(comm_topology *topology);
/* Collective, and blocks with no deadline. Fills in all but `rank` and `size`. */
halay_status topology_discover(comm_topology *topology, mpi_communicator all);
void topology_free(comm_topology *topology);
/* Returns a rank of this host whose process has ended, or -1. */
int topology_find_ended_rank(const comm_topology *topology);

static inline int host_size(const comm_topology *topology, int host) {
  return topology->host_starts[host + 1] - topology->host_starts[host];
}

static inline int rank_after(const comm_topology *topology, int rank, int gap) {
  return (rank + gap + topology->size) % topology->size;
}

/* Each rank starts with its next neighbour, so that not all ranks address one peer at once. */
static inline int nth_peer(const comm_topology *topology, int n) {
  return (topology->rank + 1 + n) % topology->size;
}
