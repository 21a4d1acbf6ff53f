#include "collectives/comm/topology.h"

#include "core/os/machine.h"
#include "core/os/processes.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct local_peer {
  cpu_set_t cpus; /* that the peer may run on */
  int rank, pid;
  uint64_t pid_namespace;
} local_peer;

/* Each CPU is divided among the ranks that may run on it. */
static double share_of_cpus(const local_peer *peers, int ranks, int me) {
  double share = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &peers[me].cpus)) continue;
    int users = 0;
    for (int rank = 0; rank < ranks; rank++) users += CPU_ISSET(cpu, &peers[rank].cpus) != 0;
    share += 1.0 / users;
  }
  return fmin(share, machine_cpu_quota() / ranks) + 1e-9;
}

/* On entry, `hosts` holds the lowest rank on each rank's host. */
static void number_hosts(comm_topology *topology) {
  for (int rank = 0; rank < topology->size; rank++) {
    int first = topology->hosts[rank];
    int host = topology->hosts[rank] =
        first == rank ? topology->host_count++ : topology->hosts[first];
    topology->local_ranks[rank] = topology->host_starts[host + 1]++;
  }
  for (int host = 0; host < topology->host_count; host++)
    topology->host_starts[host + 1] += topology->host_starts[host];
  for (int rank = 0; rank < topology->size; rank++) {
    int host = topology->hosts[rank];
    topology->by_host[topology->host_starts[host] + topology->local_ranks[rank]] = rank;
    topology->shares[rank + 1] =
        topology->shares[rank] + 1.0 / topology->host_count / host_size(topology, host);
  }
  topology->shares[topology->size] = 1;
}

halay_status topology_discover(comm_topology *topology, mpi_communicator all) {
  mpi_communicator host = {0};
  TRY(mpi_split_by_host(all, &host));
  TRY(mpi_rank_and_size(host, &topology->local_rank, &topology->local_size));
  local_peer *peers = topology->local_peers;
  local_peer *own = &peers[topology->local_rank];
  *own = (local_peer){
      .rank = topology->rank, .pid = getpid(), .pid_namespace = process_pid_namespace()};
  machine_affinity(&own->cpus);
  TRY(mpi_allgather_in_place(host, peers, sizeof *peers));
  double share = share_of_cpus(peers, topology->local_size, topology->local_rank);
  topology->is_oversubscribed = share < 1;
  topology->core_share = topology->is_oversubscribed ? 1 : (int)share;
  topology->hosts[topology->rank] = peers[0].rank;
  for (int i = 0; i < topology->local_size; i++)
    if (own->pid_namespace != 0 && peers[i].pid_namespace == own->pid_namespace)
      topology->pids[i] = peers[i].pid;
  free(peers);
  topology->local_peers = NULL;
  TRY(mpi_allgather_in_place(all, topology->hosts, sizeof(int)));
  number_hosts(topology);
  return mpi_free_communicator(host);
}

halay_status topology_allocate(comm_topology *topology) {
  size_t entries = (size_t)topology->size + 1;
  topology->hosts = calloc(5 * entries, sizeof(int));
  topology->shares = calloc(entries, sizeof(double));
  topology->local_peers = calloc(entries, sizeof(local_peer));
  if (!topology->hosts || !topology->shares || !topology->local_peers)
    return OUT_OF_MEMORY("the topology");
  topology->local_ranks = topology->hosts + entries;
  topology->by_host = topology->hosts + 2 * entries;
  topology->host_starts = topology->hosts + 3 * entries;
  topology->pids = topology->hosts + 4 * entries;
  return HALAY_OK;
}

void topology_free(comm_topology *topology) {
  free(topology->hosts);
  free(topology->shares);
  free(topology->local_peers);
}

int topology_find_ended_rank(const comm_topology *topology) {
  for (int i = 0; topology->host_count > 0 && i < topology->local_size; i++)
    if (topology->pids[i] != 0 && !process_is_alive(topology->pids[i]))
      return topology->by_host[topology->host_starts[topology->hosts[topology->rank]] + i];
  return -1;
}
