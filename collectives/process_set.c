/* Making and ending a process set, and finding out where its ranks are. */
#include "collectives/agreement.h"
#include "collectives/mpi_lifetime.h"
#include "collectives/mpi_set.h"
#include "core/machine.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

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
  set->headers = calloc((size_t)set->layout.size, sizeof *set->headers);
  return set->requests && set->headers ? HALAY_OK : OUT_OF_MEMORY("the process set");
}

static halay_status connect_set(process_set *set, int64_t mpi_comm) {
  MPI_Comm parent = MPI_COMM_NULL;
  TRY(choose_parent(mpi_comm, &parent));
  TRY(equip(set, parent));
  if (mpi_comm == 0 && set->layout.size == 1) TRY(check_launcher());
  set->host_names = calloc((size_t)set->layout.size, sizeof *set->host_names);
  set->sightings = calloc((size_t)set->layout.size, sizeof *set->sightings);
  if (!set->host_names || !set->sightings) return OUT_OF_MEMORY("the process set");
  /* Until the copy is ready, nothing may listen on it. */
  MPI_Comm *copy = (MPI_Comm *)(void *)set->headers;
  TRY_MPI(set, MPI_Comm_idup, parent, copy, &set->requests[0]);
  TRY(mpi_wait(set, &set->requests[0]));
  set->comm = *copy;
  TRY_MPI(set, MPI_Comm_set_errhandler, set->comm, MPI_ERRORS_RETURN);
  gethostname(set->host_names[set->layout.rank], HOST_NAME_BYTES - 1);
  return set_allgather(set, set->host_names, HOST_NAME_BYTES);
}

halay_status set_create(int64_t mpi_comm, const settings *chosen, process_set **set) {
  process_set *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the process set");
  *made = (process_set){.layout.crowded = true,
                        .comm = MPI_COMM_NULL,
                        .whole = made,
                        .settings = chosen,
                        .fault_lock = PTHREAD_MUTEX_INITIALIZER};
  this_thread()->call = "halay_init";
  halay_status status = mpi_hold(mpi_comm == 0);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  status = connect_set(made, mpi_comm);
  if (status == HALAY_OK)
    *set = made;
  else
    set_destroy(made);
  return status; /* NOLINT(clang-analyzer-unix.Malloc): a broken set stays allocated */
}

halay_status set_create_subset(process_set *whole, const int *members, int count,
                               process_set **subset) {
  bool is_member = false;
  for (int i = 0; i < count; i++) is_member |= members[i] == whole->layout.rank;
  MPI_Comm comm = MPI_COMM_NULL;
  *subset = NULL;
  TRY_MPI(whole, MPI_Comm_split, whole->comm, is_member ? 0 : MPI_UNDEFINED, whole->layout.rank,
          &comm);
  if (!is_member) return HALAY_OK;
  process_set *made = *subset = malloc(sizeof *made);
  if (made)
    *made = (process_set){.layout.crowded = true, .comm = comm, .whole = whole, .members = members};
  /* The other members are about to wait for this one. */
  if (!made || equip(made, comm) != HALAY_OK)
    return set_break_all(whole, FAIL(HALAY_ERROR_TRANSPORT, "out of memory for a process set"));
  TRY(set_survey(made));
  made->layout.crowded = whole->layout.crowded;
  return HALAY_OK;
}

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

static halay_status survey_host(process_set *set, MPI_Comm host, cpu_set_t *allowed) {
  set_layout *layout = &set->layout;
  TRY_MPI(set, MPI_Comm_rank, host, &layout->local_rank);
  TRY_MPI(set, MPI_Comm_size, host, &layout->local_size);
  machine_affinity(&allowed[layout->local_rank]);
  TRY_MPI(set, MPI_Allgather, MPI_IN_PLACE, 0, MPI_BYTE, allowed, sizeof *allowed, MPI_BYTE, host);
  double share = share_of_cpus(allowed, layout->local_size, layout->local_rank);
  layout->crowded = share < 1;
  layout->core_share = layout->crowded ? 1 : (int)share;
  int leads = layout->local_rank == 0;
  TRY_MPI(set, MPI_Allreduce, &leads, &layout->host_count, 1, MPI_INT, MPI_SUM, set->comm);
  return HALAY_OK;
}

halay_status set_survey(process_set *set) {
  cpu_set_t *allowed = calloc((size_t)set->layout.size, sizeof *allowed);
  MPI_Comm host = MPI_COMM_NULL;
  halay_status status = agree_on_outcome(set, allowed ? HALAY_OK : OUT_OF_MEMORY("the CPU masks"));
  if (status == HALAY_OK)
    status = mpi_check(set, "MPI_Comm_split_type",
                       MPI_Comm_split_type(set->comm, MPI_COMM_TYPE_SHARED, set->layout.rank,
                                           MPI_INFO_NULL, &host));
  if (status == HALAY_OK) status = survey_host(set, host, allowed);
  if (status == HALAY_OK) status = mpi_check(set, "MPI_Comm_free", MPI_Comm_free(&host));
  free(allowed);
  return status;
}

void set_destroy(process_set *set) {
  if (set_is_broken(set)) return;
  if (set->comm != MPI_COMM_NULL) MPI_Comm_free(&set->comm);
  free(set->requests);
  free(set->headers);
  free(set->host_names);
  free(set->sightings);
  if (set->whole == set) mpi_let_go();
  free(set);
}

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
