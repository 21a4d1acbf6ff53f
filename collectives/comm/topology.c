/* Finding out where a set's ranks are. */
#include "collectives/comm/call_check.h"
#include "collectives/comm/internal.h"
#include "core/os/machine.h"

#include <math.h>
#include <stdlib.h>

/* Each CPU is divided among the ranks that may run on it. */
static double share_of_cpus(const cpu_set_t *allowed, int ranks, int me) {
  double share = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed[me])) continue;
    int users = 0;
    for (int rank = 0; rank < ranks; rank++) users += CPU_ISSET(cpu, &allowed[rank]) != 0;
    share += 1.0 / users;
  }
  return fmin(share, machine_cpu_quota() / ranks) + 1e-9;
}

/* On entry, `hosts` has the first rank of each rank's host. */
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

static halay_status discover_host(communicator *comm, MPI_Comm host, cpu_set_t *allowed) {
  comm_topology *topology = &comm->topology;
  TRY_MPI(comm, MPI_Comm_rank, host, &topology->local_rank);
  TRY_MPI(comm, MPI_Comm_size, host, &topology->local_size);
  machine_affinity(&allowed[topology->local_rank]);
  TRY_MPI(comm, MPI_Allgather, MPI_IN_PLACE, 0, MPI_BYTE, allowed, sizeof *allowed, MPI_BYTE, host);
  double share = share_of_cpus(allowed, topology->local_size, topology->local_rank);
  topology->is_oversubscribed = share < 1;
  topology->core_share = topology->is_oversubscribed ? 1 : (int)share;
  int first = topology->rank;
  TRY_MPI(comm, MPI_Bcast, &first, 1, MPI_INT, 0, host);
  TRY_MPI(comm, MPI_Allgather, &first, 1, MPI_INT, topology->hosts, 1, MPI_INT, comm->mpi_comm);
  number_hosts(topology);
  return HALAY_OK;
}

static halay_status make_tables(comm_topology *topology) {
  size_t entries = (size_t)topology->size + 1;
  topology->hosts = calloc(4 * entries, sizeof(int));
  topology->shares = calloc(entries, sizeof(double));
  if (!topology->hosts || !topology->shares) return OUT_OF_MEMORY("the hosts");
  topology->local_ranks = topology->hosts + entries;
  topology->by_host = topology->hosts + 2 * entries;
  topology->host_starts = topology->hosts + 3 * entries;
  return HALAY_OK;
}

halay_status comm_discover_topology(communicator *comm) {
  cpu_set_t *allowed = calloc((size_t)comm->topology.size, sizeof *allowed);
  MPI_Comm host = MPI_COMM_NULL;
  halay_status status =
      share_status(comm, allowed ? make_tables(&comm->topology) : OUT_OF_MEMORY("the CPU masks"));
  if (status == HALAY_OK)
    status = mpi_check(comm, "MPI_Comm_split_type",
                       MPI_Comm_split_type(comm->mpi_comm, MPI_COMM_TYPE_SHARED,
                                           comm->topology.rank, MPI_INFO_NULL, &host));
  if (status == HALAY_OK) status = discover_host(comm, host, allowed);
  if (status == HALAY_OK) status = mpi_check(comm, "MPI_Comm_free", MPI_Comm_free(&host));
  free(allowed);
  return status;
}
