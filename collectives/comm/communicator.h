/* The ranks that work together, and the small blocking exchanges between them. A wait has a
 * deadline, unless waiting.h waives it. A fault or a missed deadline breaks the set for good. */
#ifndef HALAY_COLLECTIVES_COMM_COMMUNICATOR_H
#define HALAY_COLLECTIVES_COMM_COMMUNICATOR_H

#include "core/settings.h"
#include "core/status.h"

#include <stdint.h>

typedef struct process_set process_set;

typedef struct set_layout {
  int rank, size, local_rank, local_size, host_count;
  int core_share; /* this rank's part of the cores that it may use */
  bool crowded;   /* that part is less than a core, so spinning would starve a peer */

  /* Hosts are numbered in the order of their first ranks. */
  int *hosts;       /* for each rank */
  int *local_ranks; /* likewise */
  int *by_host; /* the ranks of host h are by_host[host_starts[h]] up to the next host's start */
  int *host_starts;
  /* Each host owns an equal part of a sum, and divides it among its ranks, since that needs the
   * least traffic. Rank r's part is from shares[r] to shares[r + 1], of 1. */
  double *shares;
} set_layout;

/* Collective. Reads `mpi_comm` and `ranks`. The layout has only rank and size until
 * set_survey, which is collective too. */
halay_status set_create(const halay_options *given, const settings *chosen, process_set **set);
halay_status set_survey(process_set *set);
/* Collective over `parent`, straight after an agreement. `members` are its ranks, in order; the
 * result is NULL on the others. A subset breaks with the whole. */
halay_status set_create_subset(process_set *parent, const int *members, int count,
                               process_set **subset);
/* Likewise. Each rank gets the subset that is on its own host. */
halay_status set_create_for_host(process_set *set, process_set **subset);
/* Collective. A broken set is left allocated, because MPI may still write to it. */
void set_destroy(process_set *set);

const set_layout *set_layout_of(const process_set *set);

static inline int host_size(const set_layout *layout, int host) {
  return layout->host_starts[host + 1] - layout->host_starts[host];
}

/* On few ranks each speaks to every other. On more, what all must hear is relayed: in stage k, each
 * rank passes on what it has to the rank 2^k after it. */
bool set_is_relayed(const process_set *set);

bool set_is_whole(const process_set *set);
/* The same rank as the user knows it: in the whole set. */
int set_whole_rank(const process_set *set, int rank);
const char *set_host_name(const process_set *set, int rank);
/* Whether MPI lets a thread of Halay's own call it. */
bool mpi_allows_threads(void);

bool set_is_broken(const process_set *set);
/* For a broken set: that error, as it first was. */
halay_status set_repeat_fault(const process_set *set);
/* Repeats the error that broke the set, if one did. */
halay_status set_check(process_set *set);
/* Breaks the set with a fault of this rank's, whose text is set, and tells the other ranks. */
halay_status set_break_all(process_set *set, halay_status status);
/* As set_break_all, but also tells the other ranks of an earlier fault that they have not heard. */
void set_announce_fault(process_set *set, halay_status status);

/* A second way that the ranks communicate, whose fate is tied to the set's. */
typedef struct set_companion {
  halay_status (*check)(void *self);            /* quick; a failure breaks the set */
  void (*stop)(void *self, halay_status fault); /* the set has broken; the error text is set */
  void *self;
} set_companion;

/* The companion is not copied. NULL detaches it. */
void set_attach(process_set *set, const set_companion *companion);
/* `listener` is told, once, when the set breaks. */
void set_on_break(process_set *set, void (*listener)(void *self), void *self);
/* Breaks the set if its companion has failed or another rank has sent word of a fault. */
halay_status set_listen_for_faults(process_set *set);
/* For a wait with no deadline: breaks the set if another rank has missed one. */
halay_status set_listen_for_missed_deadlines(process_set *set);
/* Frees memory that an exchange has used, unless a broken one may still be using it. */
void set_free(const process_set *set, void *memory);

/* In place, on host memory. Rank r gives bytes cuts[r] to cuts[r + 1], fewer than 2 GiB. */
halay_status set_allgather_ragged(process_set *set, void *buffer, const size_t *cuts);
halay_status set_allgather(process_set *set, void *buffer, size_t bytes_each);
/* What goes to one rank, and comes from it. */
typedef struct parcel {
  const void *from;
  size_t from_bytes;
  void *to;
  size_t to_bytes;
} parcel;

/* At most `most` bytes of each half, from byte `at` on. */
parcel parcel_piece(parcel whole, size_t at, size_t most);

/* Takes one for each rank, and passes over this rank's own. */
halay_status set_exchange(process_set *set, const parcel *parcels);
halay_status set_broadcast(process_set *set, void *buffer, size_t bytes, int root);
/* Bitwise or. */
halay_status set_merge_bits(process_set *set, uint8_t *bits, size_t bytes);

#endif
