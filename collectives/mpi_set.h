/* The inside of a process set, for the code that speaks MPI. */
#ifndef HALAY_COLLECTIVES_MPI_SET_H
#define HALAY_COLLECTIVES_MPI_SET_H

#include "collectives/waiting.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

/* Messages of one tag match in the order they were posted, which is the same on all ranks. */
enum { TAG_CONTROL, TAG_GATHER, TAG_PUBLISH, TAG_FAULT, TAG_ROUND, TAG_ROUND_REST };

/* Short enough that MPI sends it without waiting for the receiver. */
typedef struct fault_notice {
  int32_t status;
  char text[1020];
} fault_notice;

enum { HOST_NAME_BYTES = 64 };

struct process_set {
  set_layout layout;
  MPI_Comm comm;
  process_set *whole; /* itself, unless this is a subset */
  const int *members; /* NULL for the whole */

  /* What MPI reads and writes lives here and not on a stack, to outlast a missed deadline. */
  MPI_Request *requests; /* a batch, see below */
  struct header *headers;
  char text[ERROR_TEXT_BYTES];

  /* The rest is used only in the whole set. */
  const settings *settings;
  char (*host_names)[HOST_NAME_BYTES];
  sighting *sightings;

  /* Any thread may find a fault. The first to take the lock writes the text, then the status. */
  pthread_mutex_t fault_lock;
  _Atomic halay_status fault;
  char fault_text[ERROR_TEXT_BYTES];
  fault_notice notice;
  set_companion companion;
  void (*on_break)(void *listener);
  void *listener;
};

/* Takes the status of an error whose text is set. */
halay_status set_break(process_set *set, halay_status status);

/* Breaks the set unless `code`, which `what` returned, is MPI_SUCCESS. */
halay_status mpi_check(process_set *set, const char *what, int code);
#define TRY_MPI(set, function, ...) TRY(mpi_check(set, #function, function(__VA_ARGS__)))

/* Waits for a request that involves every rank. */
halay_status mpi_wait(process_set *set, MPI_Request *request);

/* A batch is a receive and a send for each rank. NULL if memory is short; freed by free(). */
MPI_Request *batch_create(const process_set *set);

/* Posts both halves of an exchange with `peer`. An empty half is left out, on both sides. */
halay_status batch_post(process_set *set, MPI_Request *batch, int peer, int tag, void *receive,
                        size_t receive_bytes, const void *send, size_t send_bytes);

/* Sets `pending` to a rank whose part is not done, or to -1. */
halay_status batch_test(process_set *set, MPI_Request *batch, int *pending);

/* Going round from the next rank keeps all ranks from turning to the same one at once. */
static inline int nth_peer(const set_layout *layout, int n) {
  return (layout->rank + 1 + n) % layout->size;
}

#endif
