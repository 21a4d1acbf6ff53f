/* The ranks that work together, and the small blocking exchanges between them. Every wait has a
 * deadline. A fault or a missed deadline breaks the set for good. */
#ifndef HALAY_COLLECTIVES_PROCESS_SET_H
#define HALAY_COLLECTIVES_PROCESS_SET_H

#include "core/settings.h"
#include "core/status.h"

#include <stdint.h>

typedef struct process_set process_set;

typedef struct set_layout {
  int rank, size, local_rank, local_size, host_count;
  int core_share; /* this rank's part of the cores that it may use */
  bool crowded;   /* that part is less than a core, so spinning would starve a peer */
} set_layout;

/* Collective. `mpi_comm` is as in halay_options. The layout has only rank and size until
 * set_survey, which is collective too. */
halay_status set_create(int64_t mpi_comm, double timeout_seconds, process_set **set);
halay_status set_survey(process_set *set);
/* Collective. A broken set is left allocated, because MPI may still write to it. */
void set_destroy(process_set *set);

const set_layout *set_layout_of(const process_set *set);

bool set_is_broken(const process_set *set);
/* Repeats the error that broke the set, if one did. */
halay_status set_check(process_set *set);
/* Breaks the set with a fault of this rank's, whose text is set, and tells the other ranks. */
halay_status set_break_all(process_set *set, halay_status status);

/* A second way that the ranks communicate, whose fate is tied to the set's. */
typedef struct set_companion {
  halay_status (*check)(void *self); /* quick; a failure breaks the set */
  void (*stop)(void *self);          /* the set has broken */
  void *self;
} set_companion;

/* All zeros detaches it. */
void set_attach(process_set *set, set_companion companion);
/* For messages: names the public call under way, if it is not one that opens with an agreement. */
void set_name_call(process_set *set, const char *call);
/* Frees memory that an exchange has used, unless a broken one may still be using it. */
void set_free(const process_set *set, void *memory);

/* In place, on host memory. Rank r gives bytes cuts[r] to cuts[r + 1], fewer than 2 GiB. */
halay_status set_allgather_ragged(process_set *set, void *buffer, const size_t *cuts);
halay_status set_allgather(process_set *set, void *buffer, size_t bytes_each);
/* Each buffer has a piece for each rank; this rank's own is left alone. */
halay_status set_alltoall(process_set *set, const void *from, void *to, size_t bytes_each);
halay_status set_broadcast(process_set *set, void *buffer, size_t bytes, int root);
/* Bitwise or. */
halay_status set_merge_bits(process_set *set, uint8_t *bits, size_t bytes);

/* All zeros as a wait begins, and again after any progress. */
typedef struct wait_clock {
  double last_turn, waited;
} wait_clock;

/* The seconds waited so far, without any that the process spent suspended. */
double wait_clock_tick(wait_clock *clock);

enum { ANY_RANK = -1, OWN_GPU = -2 };

/* One turn of a wait for `rank`, which may be one of those two: spins, yields or sleeps, and breaks
 * the set at the deadline. */
halay_status set_idle(process_set *set, wait_clock *clock, int rank);

#endif
