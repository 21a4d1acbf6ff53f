/* Making and ending a process set. */

#include "collectives/comm/call_check.h"
#include "collectives/comm/internal.h"
#include "collectives/mpi/lifetime.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_RANKS_WITHOUT_RELAYS = 8 };

static halay_status choose_parent(int64_t mpi_comm, MPI_Comm *parent) {
  /* As a handle, 0 is either the world or invalid. Open MPI turns an invalid one into NULL. */
  *parent = mpi_comm == 0 ? MPI_COMM_WORLD : MPI_Comm_f2c((MPI_Fint)mpi_comm);
  if (mpi_comm != (MPI_Fint)mpi_comm || !*parent)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is not a result of MPI_Comm_c2f");
  if (*parent == MPI_COMM_NULL)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is MPI_COMM_NULL");
  int joins_two_groups = 0;
  MPI_Comm_test_inter(*parent, &joins_two_groups);
  if (joins_two_groups)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_init: mpi_comm is an intercommunicator");
  return HALAY_OK;
}

/* Under a launcher that this MPI does not speak, every process starts as rank 0 of 1. */
static halay_status check_launcher(void) {
  /* Each size counts only beside its rank, since a job's shell may have the size alone. */
  static const char *const pairs[][2] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
                                         {"PMI_SIZE", "PMI_RANK"},
                                         {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
                                         {"WORLD_SIZE", "RANK"}};
  for (size_t i = 0; i < sizeof pairs / sizeof pairs[0]; i++) {
    char size[VALUE_BYTES];
    if (!environment_text(pairs[i][0], size) || !getenv(pairs[i][1])) continue;
    if (!(parse_number(size) > 1)) return HALAY_OK;
    return FAIL(
        HALAY_ERROR_MISMATCH,
        "halay_init: MPI has this process as rank 0 of 1, but %s is %.20s, so each process would "
        "train alone. Start the job with the mpirun of the MPI that Halay was built with, or with "
        "srun --mpi=pmix; to run alone on purpose, unset %s",
        pairs[i][0], size, pairs[i][0]);
  }
  return HALAY_OK;
}

static halay_status allocate_buffers(communicator *comm, MPI_Comm mpi_comm) {
  TRY_MPI(comm, MPI_Comm_rank, mpi_comm, &comm->topology.rank);
  TRY_MPI(comm, MPI_Comm_size, mpi_comm, &comm->topology.size);
  comm->requests = batch_create(comm);
  comm->more_requests = batch_create(comm);
  comm->headers = calloc((size_t)comm->topology.size, sizeof *comm->headers);
  return comm->requests && comm->more_requests && comm->headers ? HALAY_OK
                                                                : OUT_OF_MEMORY("the process set");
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

/* Like MPI_Init, this has no deadline. */
static halay_status pick_ranks(communicator *comm, const halay_options *given, MPI_Comm parent,
                               MPI_Comm *picked) {
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  TRY_MPI(comm, MPI_Comm_group, parent, &all);
  TRY_MPI(comm, MPI_Group_incl, all, (int)given->rank_count, given->ranks, &some);
  TRY_MPI(comm, MPI_Comm_create_group, parent, some, 0, picked);
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  return HALAY_OK;
}

static halay_status copy_communicator(communicator *comm, MPI_Comm parent) {
  TRY(allocate_buffers(comm, parent));
  comm->host_names = calloc((size_t)comm->topology.size, sizeof *comm->host_names);
  comm->last_seen_ops = calloc((size_t)comm->topology.size, sizeof *comm->last_seen_ops);
  comm->wait_reports = calloc((size_t)comm->topology.size, sizeof *comm->wait_reports);
  if (!comm->host_names || !comm->last_seen_ops || !comm->wait_reports)
    return OUT_OF_MEMORY("the process set");
  /* Until the copy is ready, nothing may listen on it. */
  MPI_Comm *copy = (MPI_Comm *)(void *)comm->headers;
  TRY_MPI(comm, MPI_Comm_idup, parent, copy, &comm->requests[0]);
  TRY(mpi_wait(comm, &comm->requests[0]));
  comm->mpi_comm = *copy;
  TRY_MPI(comm, MPI_Comm_set_errhandler, comm->mpi_comm, MPI_ERRORS_RETURN);
  gethostname(comm->host_names[comm->topology.rank], HOST_NAME_BYTES - 1);
  return comm_allgather(comm, comm->host_names, HOST_NAME_BYTES);
}

static halay_status connect_ranks(communicator *comm, const halay_options *given) {
  MPI_Comm parent = MPI_COMM_NULL;
  int size = 0;
  TRY(choose_parent(given->mpi_comm, &parent));
  TRY_MPI(comm, MPI_Comm_rank, parent, &comm->topology.rank);
  TRY_MPI(comm, MPI_Comm_size, parent, &size);
  if (given->mpi_comm == 0 && size == 1) TRY(check_launcher());
  if (given->rank_count == 0) return copy_communicator(comm, parent);
  TRY(check_ranks(given, comm->topology.rank, size));
  TRY(pick_ranks(comm, given, parent, &parent));
  TRY(copy_communicator(comm, parent));
  return mpi_check(comm, "MPI_Comm_free", MPI_Comm_free(&parent));
}

halay_status comm_create(const halay_options *given, const settings *chosen, communicator **comm) {
  communicator *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the process set");
  *made = (communicator){.topology.is_oversubscribed = true,
                         .mpi_comm = MPI_COMM_NULL,
                         .global = made,
                         .settings = chosen,
                         .fault_lock = PTHREAD_MUTEX_INITIALIZER};
  this_thread()->call = "halay_init";
  halay_status status = mpi_hold(given->mpi_comm == 0);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  status = connect_ranks(made, given);
  /* The others are waiting for this rank, which must then not wait for them in MPI_Finalize. */
  if (status == HALAY_ERROR_RESOURCE) comm_break(made, status);
  if (status == HALAY_OK)
    *comm = made;
  else
    comm_destroy(made);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): a broken set stays allocated */
}

static halay_status split_off(communicator *parent, const int *members, int count,
                              communicator **subset) {
  bool is_member = false;
  for (int i = 0; i < count; i++) is_member |= members[i] == parent->topology.rank;
  MPI_Comm mpi_comm = MPI_COMM_NULL;
  *subset = NULL;
  TRY_MPI(parent, MPI_Comm_split, parent->mpi_comm, is_member ? members[0] : MPI_UNDEFINED,
          parent->topology.rank, &mpi_comm);
  if (!is_member) return HALAY_OK;
  communicator *made = *subset = malloc(sizeof *made);
  if (made)
    *made = (communicator){.topology.is_oversubscribed = true,
                           .mpi_comm = mpi_comm,
                           .global = parent->global,
                           .members = calloc((size_t)count, sizeof(int))};
  /* The other members are about to wait for this one. */
  if (!made || !made->members || allocate_buffers(made, mpi_comm) != HALAY_OK)
    return comm_break_all(parent, FAIL(HALAY_ERROR_TRANSPORT, "out of memory for a process set"));
  for (int i = 0; i < count; i++) made->members[i] = comm_global_rank(parent, members[i]);
  halay_status status = comm_discover_topology(made);
  made->topology.is_oversubscribed = parent->topology.is_oversubscribed;
  return status;
}

/* Several subsets can be made at once, if they share no rank. */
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

halay_status comm_create_for_host(communicator *comm, communicator **subset) {
  const comm_topology *topology = &comm->topology;
  return comm_create_subset(
      comm, topology->by_host + topology->host_starts[topology->hosts[topology->rank]],
      topology->local_size, subset);
}

void comm_destroy(communicator *comm) {
  if (comm_is_broken(comm)) return;
  if (comm->global == comm) comm_receive_wait_reports(comm);
  if (comm->mpi_comm != MPI_COMM_NULL) MPI_Comm_free(&comm->mpi_comm);
  free(comm->requests);
  free(comm->more_requests);
  free(comm->topology.hosts);
  free(comm->topology.shares);
  free(comm->members);
  free(comm->wait_reports);
  free(comm->headers);
  free(comm->host_names);
  free(comm->last_seen_ops);
  if (comm->global == comm) mpi_let_go();
  free(comm);
}

bool comm_is_relayed(const communicator *comm) {
  return comm->topology.size > MAX_RANKS_WITHOUT_RELAYS;
}

bool comm_is_global(const communicator *comm) { return comm == comm->global; }

int comm_global_rank(const communicator *comm, int rank) {
  return comm->members ? comm->members[rank] : rank;
}

const char *comm_host_name(const communicator *comm, int rank) {
  return comm->global->host_names[comm_global_rank(comm, rank)];
}

bool mpi_allows_threads(void) {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

const comm_topology *comm_topology_of(const communicator *comm) { return &comm->topology; }
