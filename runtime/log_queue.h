/* Carries every rank's logs to rank 0, which writes their means. A callback hook only queues its
 * logs, since a program may call a hook on some ranks alone. The logs travel in the next call that
 * all ranks are known to make. That is usually a step, which even a joined rank takes.
 * callbacks/log_writer.c defines the records and the rows. */
#pragma once

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"
#include "core/containers/list.h"

enum { LOG_QUEUE_HOOKS = 16, LOG_QUEUE_FIRST_FLAG_BIT = 14 };

typedef struct log_queue log_queue;

struct log_queue {
  /* These hold what was queued since the latest step or gather. */
  buffer records;
  size_t hook_calls[LOG_QUEUE_HOOKS];
  list rows; /* the rows that rank 0 will write from the records */

  /* Rank r's records are bytes cuts[r] to cuts[r + 1]. */
  void (*write_rows)(log_queue *self, const char *records, const size_t *cuts, int ranks);
  void (*free_row)(void *row);
  /* Rank 0 calls no hook once it has joined, so each step then asks for the batch's rows. */
  void (*request_batch_rows)(void *callbacks);
  void *writing_callbacks; /* the callbacks with a log writer and an open epoch */

  int open_epochs; /* how many lists of callbacks are inside an epoch */
  /* The latest step showed that all ranks will call these hooks. */
  bool gathers_at_epoch_end, gathers_at_train_end;
  char failure[ERROR_TEXT_BYTES]; /* the first write that failed and has not been reported */
};

/* A step puts this rank's flags into its header, and then gives those of all ranks to
 * log_queue_step, which is collective. */
uint32_t log_queue_step_flags(const log_queue *self);
halay_status log_queue_step(log_queue *self, communicator *comm, uint32_t flags, bool has_joined);

/* Collective. Gathers the records, has rank 0 write its rows, and empties the queue. */
halay_status log_queue_gather(log_queue *self, communicator *comm);
/* Does log_queue_gather's work in a job of one rank. */
void log_queue_write_alone(log_queue *self);
/* Returns the first failure to write a row, and then forgets it. */
halay_status log_queue_take_failure(log_queue *self);
/* Collective. Gathers the logs, and returns any failure to write them on all ranks. */
halay_status log_queue_finish(log_queue *self, communicator *comm);

void log_queue_free(log_queue *self);
