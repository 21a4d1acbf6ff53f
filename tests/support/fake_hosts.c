/* Lets ranks on one machine take the paths of a larger job. TEST_HOSTS has a letter for each rank,
 * which names its host: "aaab" puts three ranks on one host and the fourth on another. TEST_RELAYS
 * makes even a few ranks relay their messages. */
#include "collectives/comm/communicator.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
bool __real_comm_is_relayed(const communicator *comm);
bool __wrap_comm_is_relayed(const communicator *comm);
int __wrap_MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *result);

bool __wrap_comm_is_relayed(const communicator *comm) {
  return getenv("TEST_RELAYS") || __real_comm_is_relayed(comm);
}

int __wrap_MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *result) {
  const char *hosts = getenv("TEST_HOSTS");
  int rank = 0;
  if (!hosts) return PMPI_Comm_split_type(comm, type, key, info, result);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const char host[] = {hosts[(size_t)rank % strlen(hosts)], '\0'};
  setenv("DOUBLE_HOST", host, 0); /* so that each host has GPUs of its own */
  return MPI_Comm_split(comm, host[0], key, result);
}
/* NOLINTEND(bugprone-reserved-identifier) */
