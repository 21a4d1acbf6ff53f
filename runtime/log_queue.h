/* Carries every rank's logs to rank 0, which writes their means. A hook only queues its logs, since
 * it may be called on some ranks alone. They travel in the next call that all ranks are known to
 * make, which is usually a step; a rank that has joined takes that too. callbacks/log_writer.c
 * gives the records and rows their meaning. */
#ifndef HALAY_RUNTIME_LOG_QUEUE_H
#define HALAY_RUNTIME_LOG_QUEUE_H

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"
#include "core/containers/list.h"

enum { LOG_QUEUE_HOOKS = 16, LOG_QUEUE_FIRST_FLAG_BIT = 13 };

typedef struct log_queue log_queue;

struct log_queue {
  /* Since the latest step or gather. */
  buffer records;
  size_t hook_calls[LOG_QUEUE_HOOKS];
  list rows; /* what rank 0's writers wait for */

  /* Rank r's records are bytes cuts[r] to cuts[r + 1]. */
  void (*write_rows)(log_queue *self, const char *records, const size_t *cuts, int ranks);
  void (*free_row)(void *row);
  /* Rank 0 calls no hook once it has joined, so each step then asks for the batch's rows. */
  void (*request_batch_rows)(void *callbacks);
  void *writing_callbacks; /* those with writers that are inside an epoch, or NULL */

  int open_epochs; /* how many lists of callbacks are inside an epoch */
  /* The latest step showed that all ranks will call these hooks. */
  bool gathers_at_epoch_end, gathers_at_train_end;
  char failure[ERROR_TEXT_BYTES]; /* the first write that failed and has not been reported */
};

/* This rank's flags for a step's header; and, collective, what the step does about all ranks'. */
uint32_t log_queue_step_flags(const log_queue *self);
halay_status log_queue_step(log_queue *self, communicator *comm, uint32_t flags, bool has_joined);

/* Collective. Has the rows written, and empties the queue. */
halay_status log_queue_gather(log_queue *self, communicator *comm);
/* The same for a job of one rank. */
void log_queue_write_alone(log_queue *self);
/* Returns this rank's failure to write, once. */
halay_status log_queue_take_failure(log_queue *self);
/* Collective. Gathers, and gives that failure to all ranks. */
halay_status log_queue_finish(log_queue *self, communicator *comm);

void log_queue_free(log_queue *self);

#endif
