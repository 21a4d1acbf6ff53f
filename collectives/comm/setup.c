#include "collectives/comm/setup.h"

#include "collectives/comm/call_check.h"
#include "collectives/comm/startup.h"
#include "collectives/comm/wait_reports.h"
#include "collectives/mpi/lifetime.h"

#include <stdlib.h>
#include <unistd.h>

static halay_status allocate_buffers(communicator *comm, mpi_communicator handle) {
  TRY_MPI(comm, mpi_rank_and_size(handle, &comm->topology.rank, &comm->topology.size));
  comm->requests = requests_create(comm, 2);
  comm->headers = calloc((size_t)comm->topology.size, sizeof *comm->headers);
  return comm->requests && comm->headers ? HALAY_OK : OUT_OF_MEMORY("a communicator");
}

static halay_status check_ranks(const halay_options *given, int own, int size) {
  bool is_member = false;
  for (size_t i = 0; given->ranks && i < given->rank_count; i++) {
    int rank = given->ranks[i];
    if (rank < 0 || rank >= size)
      return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: ranks has %d, but the ranks are 0 to %d", rank,
                  size - 1);
    for (size_t earlier = 0; earlier < i; earlier++)
      if (given->ranks[earlier] == rank)
        return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: ranks has %d twice", rank);
    is_member |= rank == own;
  }
  return is_member ? HALAY_OK
                   : FAIL(HALAY_ERROR_ARGUMENT, "halay_init: rank %d is not among the ranks", own);
}

static halay_status copy_communicator(communicator *comm, mpi_communicator parent) {
  TRY(allocate_buffers(comm, parent));
  comm->host_names = calloc((size_t)comm->topology.size, sizeof *comm->host_names);
  comm->last_seen_ops = calloc((size_t)comm->topology.size, sizeof *comm->last_seen_ops);
  comm->wait_reports = calloc((size_t)comm->topology.size, sizeof *comm->wait_reports);
  if (!comm->host_names || !comm->last_seen_ops || !comm->wait_reports)
    return OUT_OF_MEMORY("a communicator");
  /* A wait polls comm->mpi for faults, so the duplicate may go there only once it is ready. */
  TRY_MPI(comm, mpi_post_duplicate(parent, &comm->unready_mpi, &comm->requests[0]));
  TRY(comm_await_request(comm, &comm->requests[0]));
  comm->mpi = comm->unready_mpi;
  TRY_MPI(comm, mpi_return_errors(comm->mpi));
  gethostname(comm->host_names[comm->topology.rank], HOST_NAME_BYTES - 1);
  return comm_allgather(comm, comm->host_names, HOST_NAME_BYTES);
}

static halay_status connect_ranks(communicator *comm, const halay_options *given) {
  mpi_communicator parent = {0};
  int size = 0;
  TRY(mpi_from_option(given->mpi_comm, &parent));
  TRY_MPI(comm, mpi_rank_and_size(parent, &comm->topology.rank, &size));
  TRY(startup_check_world(given, comm->topology.rank, size));
  if (given->rank_count == 0) return copy_communicator(comm, parent);
  TRY(check_ranks(given, comm->topology.rank, size));
  mpi_communicator picked = {0};
  TRY_MPI(comm, mpi_pick_ranks(parent, given->ranks, given->rank_count, &picked));
  TRY(copy_communicator(comm, picked));
  return comm_check_mpi(comm, mpi_free_communicator(picked));
}

halay_status comm_create(const halay_options *given, const settings *chosen, communicator **comm) {
  communicator *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("a communicator");
  *made = (communicator){.topology.is_oversubscribed = true,
                         .global = made,
                         .settings = chosen,
                         .fault_lock = PTHREAD_MUTEX_INITIALIZER};
  this_thread()->call = "halay_init";
  halay_status status = startup_acquire_mpi(made, given);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  status = connect_ranks(made, given);
  /* The other ranks are waiting for this one, so it must not wait for them in MPI_Finalize. */
  if (status == HALAY_ERROR_RESOURCE) comm_break(made, status);
  if (status == HALAY_OK)
    *comm = made;
  else
    comm_destroy(made);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): a broken one stays allocated */
}

halay_status comm_discover_topology(communicator *comm) {
  TRY(share_status(comm, topology_allocate(&comm->topology)));
  return comm_check_mpi(comm, topology_discover(&comm->topology, comm->mpi));
}

static halay_status split_off(communicator *parent, const int *members, int count,
                              communicator **subset) {
  bool is_member = false;
  for (int i = 0; i < count; i++) is_member |= members[i] == parent->topology.rank;
  mpi_communicator handle = {0};
  *subset = NULL;
  TRY_MPI(parent, mpi_split(parent->mpi, is_member ? members[0] : -1, &handle));
  if (!is_member) return HALAY_OK;
  communicator *made = *subset = malloc(sizeof *made);
  if (made)
    *made = (communicator){.topology.is_oversubscribed = true,
                           .mpi = handle,
                           .settings = parent->settings,
                           .global = parent->global,
                           .members = calloc((size_t)count, sizeof(int))};
  /* The other members are about to wait for this rank, so they must be told. */
  if (!made || !made->members || allocate_buffers(made, handle) != HALAY_OK)
    return comm_break_all(parent, FAIL(HALAY_ERROR_TRANSPORT, "out of memory for a communicator"));
  for (int i = 0; i < count; i++) made->members[i] = comm_global_rank(parent, members[i]);
  halay_status status = comm_discover_topology(made);
  made->topology.is_oversubscribed = parent->topology.is_oversubscribed;
  return status;
}

halay_status comm_create_subset(communicator *parent, const int *members, int count,
                                communicator **subset) {
  halay_status status = split_off(parent, members, count, subset);
  if (comm_is_broken(parent)) return comm_repeat_fault(parent);
  status = share_status(parent, status);
  if (status == HALAY_OK || !*subset) return status;
  comm_destroy(*subset);
  *subset = NULL;
  return status;
}

halay_status comm_create_for_host(communicator *parent, communicator **subset) {
  const comm_topology *topology = &parent->topology;
  const int *members = topology->by_host + topology->host_starts[topology->hosts[topology->rank]];
  return comm_create_subset(parent, members, topology->local_size, subset);
}

void comm_destroy(communicator *comm) {
  if (comm_is_broken(comm)) return;
  if (comm_is_global(comm)) comm_receive_wait_reports(comm);
  if (comm->mpi.pointer) mpi_free_communicator(comm->mpi);
  free(comm->requests);
  topology_free(&comm->topology);
  free(comm->members);
  free(comm->wait_reports);
  free(comm->headers);
  free(comm->host_names);
  free(comm->last_seen_ops);
  if (comm_is_global(comm)) mpi_release();
  free(comm);
}
