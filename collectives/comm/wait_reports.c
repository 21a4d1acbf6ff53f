/* Through relays and across hosts, a rank may wait for one that only waits in turn. So a rank whose
 * wait drags on says whom it holds to blame: to those that it relays to, and to any that ask. */
#include "collectives/comm/internal.h"
#include "core/util.h"

#include <math.h>

/* A word stands until it has been missed this often. */
enum { WORDS_TO_MISS = 4 };

static const int32_t question = -1;

bool set_has_chained_waits(const process_set *set) {
  return set_is_relayed(set) || set->layout.host_count > 1;
}

/* Often enough to pass every stage before the first warning. */
double set_blame_seconds(const process_set *set) {
  const patience *limits = &set->whole->settings->patience;
  return fmax(fmin(limits->warning_seconds, limits->timeout_seconds) / 16, 0.05);
}

void set_hear_blame(process_set *set) {
  process_set *whole = set->whole;
  if (whole->comm == MPI_COMM_NULL || !whole->hearsay) return;
  pthread_mutex_lock(&whole->fault_lock);
  MPI_Status sender;
  int has_word = 0;
  int32_t culprit = 0;
  /* What has lain unread for long may be about an earlier wait. */
  bool is_news = now_seconds() - whole->listened_at < WORDS_TO_MISS * set_blame_seconds(set);
  whole->listened_at = now_seconds();
  while (MPI_Iprobe(MPI_ANY_SOURCE, TAG_BLAME, whole->comm, &has_word, &sender) == MPI_SUCCESS &&
         has_word &&
         MPI_Recv(&culprit, 1, MPI_INT32_T, sender.MPI_SOURCE, TAG_BLAME, whole->comm,
                  MPI_STATUS_IGNORE) == MPI_SUCCESS) {
    hearsay *word = &whole->hearsay[sender.MPI_SOURCE];
    word->has_asked |= culprit == question;
    if (culprit < 0 || culprit >= whole->layout.size) continue;
    word->culprit = culprit;
    word->heard_at = is_news ? now_seconds() : 0;
    word->was_asked = false;
  }
  pthread_mutex_unlock(&whole->fault_lock);
}

int set_trace_blame(process_set *set, int rank) {
  process_set *whole = set->whole;
  int culprit = set_whole_rank(set, rank);
  if (!set_has_chained_waits(set)) return culprit;
  set_hear_blame(set);
  pthread_mutex_lock(&whole->fault_lock);
  const hearsay *word = &whole->hearsay[culprit];
  if (now_seconds() - word->heard_at < WORDS_TO_MISS * set_blame_seconds(set))
    culprit = word->culprit;
  pthread_mutex_unlock(&whole->fault_lock);
  return culprit;
}

/* MPI's errors are left for the wait itself to find. */
static void send_word(const process_set *whole, const int32_t *word, int peer) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (*word != peer &&
      MPI_Isend(word, 1, MPI_INT32_T, peer, TAG_BLAME, whole->comm, &request) == MPI_SUCCESS)
    MPI_Request_free(&request);
}

void set_pass_blame(process_set *set, int rank) {
  process_set *whole = set->whole;
  int culprit = set_trace_blame(set, rank);
  int awaited = set_whole_rank(set, rank);
  pthread_mutex_lock(&whole->fault_lock);
  int32_t *number = &whole->hearsay[culprit].own_number;
  if (*number != culprit) *number = culprit;
  for (int gap = 1; gap < set->layout.size; gap *= 2) {
    int peer = set_whole_rank(set, rank_after(&set->layout, set->layout.rank, gap));
    whole->hearsay[peer].has_asked = true;
  }
  for (int peer = 0; peer < whole->layout.size; peer++) {
    if (!whole->hearsay[peer].has_asked) continue;
    send_word(whole, number, peer);
    whole->hearsay[peer].has_asked = peer == culprit;
  }
  if (!whole->hearsay[awaited].was_asked) send_word(whole, &question, awaited);
  whole->hearsay[awaited].was_asked = true;
  pthread_mutex_unlock(&whole->fault_lock);
}
