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
halay_status __real_mpi_split_by_host(mpi_communicator comm, mpi_communicator *result);
halay_status __wrap_mpi_split_by_host(mpi_communicator comm, mpi_communicator *result);

bool __wrap_comm_is_relayed(const communicator *comm) {
  return getenv("TEST_RELAYS") || __real_comm_is_relayed(comm);
}

halay_status __wrap_mpi_split_by_host(mpi_communicator comm, mpi_communicator *result) {
  const char *hosts = getenv("TEST_HOSTS");
  int rank = 0;
  if (!hosts) return __real_mpi_split_by_host(comm, result);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const char host[] = {hosts[(size_t)rank % strlen(hosts)], '\0'};
  setenv("DOUBLE_HOST", host, 0); /* so that each host has GPUs of its own */
  return mpi_split(comm, host[0], result);
}
/* NOLINTEND(bugprone-reserved-identifier) */
