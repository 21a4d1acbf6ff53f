/* Through relays and across hosts, a rank may wait for one that only waits in turn. So a rank whose
 * wait drags on says whom it holds to blame: to those that it relays to, and to any that ask. */
#include "collectives/comm/internal.h"
#include "core/util.h"

#include <math.h>

/* A word stands until it has been missed this often. */
enum { WORDS_TO_MISS = 4 };

static const int32_t question = -1;

bool comm_has_chained_waits(const communicator *comm) {
  return comm_is_relayed(comm) || comm->topology.host_count > 1;
}

/* Often enough to pass every stage before the first warning. */
double comm_blame_seconds(const communicator *comm) {
  const patience *limits = &comm->whole->settings->patience;
  return fmax(fmin(limits->warning_seconds, limits->timeout_seconds) / 16, 0.05);
}

void comm_hear_blame(communicator *comm) {
  communicator *whole = comm->whole;
  if (whole->mpi_comm == MPI_COMM_NULL || !whole->wait_report) return;
  pthread_mutex_lock(&whole->fault_lock);
  MPI_Status sender;
  int has_word = 0;
  int32_t culprit = 0;
  /* What has lain unread for long may be about an earlier wait. */
  bool is_news = now_seconds() - whole->listened_at < WORDS_TO_MISS * comm_blame_seconds(comm);
  whole->listened_at = now_seconds();
  while (MPI_Iprobe(MPI_ANY_SOURCE, TAG_BLAME, whole->mpi_comm, &has_word, &sender) ==
             MPI_SUCCESS &&
         has_word &&
         MPI_Recv(&culprit, 1, MPI_INT32_T, sender.MPI_SOURCE, TAG_BLAME, whole->mpi_comm,
                  MPI_STATUS_IGNORE) == MPI_SUCCESS) {
    wait_report *word = &whole->wait_report[sender.MPI_SOURCE];
    word->has_asked |= culprit == question;
    if (culprit < 0 || culprit >= whole->topology.size) continue;
    word->culprit = culprit;
    word->heard_at = is_news ? now_seconds() : 0;
    word->was_asked = false;
  }
  pthread_mutex_unlock(&whole->fault_lock);
}

int comm_trace_blame(communicator *comm, int rank) {
  communicator *whole = comm->whole;
  int culprit = comm_whole_rank(comm, rank);
  if (!comm_has_chained_waits(comm)) return culprit;
  comm_hear_blame(comm);
  pthread_mutex_lock(&whole->fault_lock);
  const wait_report *word = &whole->wait_report[culprit];
  if (now_seconds() - word->heard_at < WORDS_TO_MISS * comm_blame_seconds(comm))
    culprit = word->culprit;
  pthread_mutex_unlock(&whole->fault_lock);
  return culprit;
}

/* MPI's errors are left for the wait itself to find. */
static void send_word(const communicator *whole, const int32_t *word, int peer) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (*word != peer &&
      MPI_Isend(word, 1, MPI_INT32_T, peer, TAG_BLAME, whole->mpi_comm, &request) == MPI_SUCCESS)
    MPI_Request_free(&request);
}

void comm_pass_blame(communicator *comm, int rank) {
  communicator *whole = comm->whole;
  int culprit = comm_trace_blame(comm, rank);
  int awaited = comm_whole_rank(comm, rank);
  pthread_mutex_lock(&whole->fault_lock);
  int32_t *number = &whole->wait_report[culprit].own_number;
  if (*number != culprit) *number = culprit;
  for (int gap = 1; gap < comm->topology.size; gap *= 2) {
    int peer = comm_whole_rank(comm, rank_after(&comm->topology, comm->topology.rank, gap));
    whole->wait_report[peer].has_asked = true;
  }
  for (int peer = 0; peer < whole->topology.size; peer++) {
    if (!whole->wait_report[peer].has_asked) continue;
    send_word(whole, number, peer);
    whole->wait_report[peer].has_asked = peer == culprit;
  }
  if (!whole->wait_report[awaited].was_asked) send_word(whole, &question, awaited);
  whole->wait_report[awaited].was_asked = true;
  pthread_mutex_unlock(&whole->fault_lock);
}
