/* Making and ending a process set. */

#include "collectives/comm/call_check.h"
#include "collectives/comm/internal.h"
#include "collectives/mpi/lifetime.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_RANKS_TO_ADDRESS = 8 };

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

static halay_status equip(process_set *set, MPI_Comm comm) {
  TRY_MPI(set, MPI_Comm_rank, comm, &set->layout.rank);
  TRY_MPI(set, MPI_Comm_size, comm, &set->layout.size);
  set->requests = batch_create(set);
  set->more_requests = batch_create(set);
  set->headers = calloc((size_t)set->layout.size, sizeof *set->headers);
  return set->requests && set->more_requests && set->headers ? HALAY_OK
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
static halay_status pick_ranks(process_set *set, const halay_options *given, MPI_Comm parent,
                               MPI_Comm *picked) {
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  TRY_MPI(set, MPI_Comm_group, parent, &all);
  TRY_MPI(set, MPI_Group_incl, all, (int)given->rank_count, given->ranks, &some);
  TRY_MPI(set, MPI_Comm_create_group, parent, some, 0, picked);
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  return HALAY_OK;
}

static halay_status copy_communicator(process_set *set, MPI_Comm parent) {
  TRY(equip(set, parent));
  set->host_names = calloc((size_t)set->layout.size, sizeof *set->host_names);
  set->sightings = calloc((size_t)set->layout.size, sizeof *set->sightings);
  set->hearsay = calloc((size_t)set->layout.size, sizeof *set->hearsay);
  if (!set->host_names || !set->sightings || !set->hearsay) return OUT_OF_MEMORY("the process set");
  /* Until the copy is ready, nothing may listen on it. */
  MPI_Comm *copy = (MPI_Comm *)(void *)set->headers;
  TRY_MPI(set, MPI_Comm_idup, parent, copy, &set->requests[0]);
  TRY(mpi_wait(set, &set->requests[0]));
  set->comm = *copy;
  TRY_MPI(set, MPI_Comm_set_errhandler, set->comm, MPI_ERRORS_RETURN);
  gethostname(set->host_names[set->layout.rank], HOST_NAME_BYTES - 1);
  return set_allgather(set, set->host_names, HOST_NAME_BYTES);
}

static halay_status connect_set(process_set *set, const halay_options *given) {
  MPI_Comm parent = MPI_COMM_NULL;
  int size = 0;
  TRY(choose_parent(given->mpi_comm, &parent));
  TRY_MPI(set, MPI_Comm_rank, parent, &set->layout.rank);
  TRY_MPI(set, MPI_Comm_size, parent, &size);
  if (given->mpi_comm == 0 && size == 1) TRY(check_launcher());
  if (given->rank_count == 0) return copy_communicator(set, parent);
  TRY(check_ranks(given, set->layout.rank, size));
  TRY(pick_ranks(set, given, parent, &parent));
  TRY(copy_communicator(set, parent));
  return mpi_check(set, "MPI_Comm_free", MPI_Comm_free(&parent));
}

halay_status set_create(const halay_options *given, const settings *chosen, process_set **set) {
  process_set *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the process set");
  *made = (process_set){.layout.crowded = true,
                        .comm = MPI_COMM_NULL,
                        .whole = made,
                        .settings = chosen,
                        .fault_lock = PTHREAD_MUTEX_INITIALIZER};
  this_thread()->call = "halay_init";
  halay_status status = mpi_hold(given->mpi_comm == 0);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  status = connect_set(made, given);
  /* The others are waiting for this rank, which must then not wait for them in MPI_Finalize. */
  if (status == HALAY_ERROR_RESOURCE) set_break(made, status);
  if (status == HALAY_OK)
    *set = made;
  else
    set_destroy(made);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): a broken set stays allocated */
}

static halay_status split_off(process_set *parent, const int *members, int count,
                              process_set **subset) {
  bool is_member = false;
  for (int i = 0; i < count; i++) is_member |= members[i] == parent->layout.rank;
  MPI_Comm comm = MPI_COMM_NULL;
  *subset = NULL;
  TRY_MPI(parent, MPI_Comm_split, parent->comm, is_member ? members[0] : MPI_UNDEFINED,
          parent->layout.rank, &comm);
  if (!is_member) return HALAY_OK;
  process_set *made = *subset = malloc(sizeof *made);
  if (made)
    *made = (process_set){.layout.crowded = true,
                          .comm = comm,
                          .whole = parent->whole,
                          .members = calloc((size_t)count, sizeof(int))};
  /* The other members are about to wait for this one. */
  if (!made || !made->members || equip(made, comm) != HALAY_OK)
    return set_break_all(parent, FAIL(HALAY_ERROR_TRANSPORT, "out of memory for a process set"));
  for (int i = 0; i < count; i++) made->members[i] = set_whole_rank(parent, members[i]);
  halay_status status = set_survey(made);
  made->layout.crowded = parent->layout.crowded;
  return status;
}

/* Several subsets can be made at once, if they share no rank. */
halay_status set_create_subset(process_set *parent, const int *members, int count,
                               process_set **subset) {
  halay_status status = split_off(parent, members, count, subset);
  if (set_is_broken(parent)) return set_repeat_fault(parent);
  status = agree_on_outcome(parent, status);
  if (status == HALAY_OK || !*subset) return status;
  set_destroy(*subset);
  *subset = NULL;
  return status;
}

halay_status set_create_for_host(process_set *set, process_set **subset) {
  const set_layout *layout = &set->layout;
  return set_create_subset(set, layout->by_host + layout->host_starts[layout->hosts[layout->rank]],
                           layout->local_size, subset);
}

void set_destroy(process_set *set) {
  if (set_is_broken(set)) return;
  if (set->whole == set) set_hear_blame(set);
  if (set->comm != MPI_COMM_NULL) MPI_Comm_free(&set->comm);
  free(set->requests);
  free(set->more_requests);
  free(set->layout.hosts);
  free(set->layout.shares);
  free(set->members);
  free(set->hearsay);
  free(set->headers);
  free(set->host_names);
  free(set->sightings);
  if (set->whole == set) mpi_let_go();
  free(set);
}

bool set_is_relayed(const process_set *set) { return set->layout.size > MAX_RANKS_TO_ADDRESS; }

bool set_is_whole(const process_set *set) { return set == set->whole; }

int set_whole_rank(const process_set *set, int rank) {
  return set->members ? set->members[rank] : rank;
}

const char *set_host_name(const process_set *set, int rank) {
  return set->whole->host_names[set_whole_rank(set, rank)];
}

bool mpi_allows_threads(void) {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

const set_layout *set_layout_of(const process_set *set) { return &set->layout; }
