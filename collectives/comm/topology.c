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
static void number_hosts(set_layout *layout) {
  for (int rank = 0; rank < layout->size; rank++) {
    int first = layout->hosts[rank];
    int host = layout->hosts[rank] = first == rank ? layout->host_count++ : layout->hosts[first];
    layout->local_ranks[rank] = layout->host_starts[host + 1]++;
  }
  for (int host = 0; host < layout->host_count; host++)
    layout->host_starts[host + 1] += layout->host_starts[host];
  for (int rank = 0; rank < layout->size; rank++) {
    int host = layout->hosts[rank];
    layout->by_host[layout->host_starts[host] + layout->local_ranks[rank]] = rank;
    layout->shares[rank + 1] =
        layout->shares[rank] + 1.0 / layout->host_count / host_size(layout, host);
  }
  layout->shares[layout->size] = 1;
}

static halay_status survey_host(process_set *set, MPI_Comm host, cpu_set_t *allowed) {
  set_layout *layout = &set->layout;
  TRY_MPI(set, MPI_Comm_rank, host, &layout->local_rank);
  TRY_MPI(set, MPI_Comm_size, host, &layout->local_size);
  machine_affinity(&allowed[layout->local_rank]);
  TRY_MPI(set, MPI_Allgather, MPI_IN_PLACE, 0, MPI_BYTE, allowed, sizeof *allowed, MPI_BYTE, host);
  double share = share_of_cpus(allowed, layout->local_size, layout->local_rank);
  layout->crowded = share < 1;
  layout->core_share = layout->crowded ? 1 : (int)share;
  int first = layout->rank;
  TRY_MPI(set, MPI_Bcast, &first, 1, MPI_INT, 0, host);
  TRY_MPI(set, MPI_Allgather, &first, 1, MPI_INT, layout->hosts, 1, MPI_INT, set->comm);
  number_hosts(layout);
  return HALAY_OK;
}

static halay_status make_tables(set_layout *layout) {
  size_t entries = (size_t)layout->size + 1;
  layout->hosts = calloc(4 * entries, sizeof(int));
  layout->shares = calloc(entries, sizeof(double));
  if (!layout->hosts || !layout->shares) return OUT_OF_MEMORY("the hosts");
  layout->local_ranks = layout->hosts + entries;
  layout->by_host = layout->hosts + 2 * entries;
  layout->host_starts = layout->hosts + 3 * entries;
  return HALAY_OK;
}

halay_status set_survey(process_set *set) {
  cpu_set_t *allowed = calloc((size_t)set->layout.size, sizeof *allowed);
  MPI_Comm host = MPI_COMM_NULL;
  halay_status status =
      agree_on_outcome(set, allowed ? make_tables(&set->layout) : OUT_OF_MEMORY("the CPU masks"));
  if (status == HALAY_OK)
    status = mpi_check(set, "MPI_Comm_split_type",
                       MPI_Comm_split_type(set->comm, MPI_COMM_TYPE_SHARED, set->layout.rank,
                                           MPI_INFO_NULL, &host));
  if (status == HALAY_OK) status = survey_host(set, host, allowed);
  if (status == HALAY_OK) status = mpi_check(set, "MPI_Comm_free", MPI_Comm_free(&host));
  free(allowed);
  return status;
}
