/* A callback on rank 0 that writes or shows the logs' means over the ranks. */
#ifndef HALAY_CALLBACKS_LOG_WRITER_H
#define HALAY_CALLBACKS_LOG_WRITER_H

#include "callbacks/callbacks.h"

typedef struct log_writer log_writer;

/* This is the first field of a writer's state. */
struct log_writer {
  /* Runs in every hook, and says whether the hook's logs are to be written. */
  bool (*wants)(log_writer *self, const halay_event *event);
  /* Runs once the means are known, which may be after the callbacks are destroyed. */
  halay_status (*write)(log_writer *self, const halay_event *event);
  void (*destroy)(log_writer *self);

  int references; /* the callbacks, and each row that waits */
  bool has_warned;
};

/* Takes the writer, and destroys it on failure. */
halay_status log_writer_add(halay_callbacks *callbacks, log_writer *writer);

/* Lets steps tell the other ranks whether this one will call halay_on_epoch_end. */
void log_writers_set_in_epoch(halay_callbacks *callbacks, bool is_in_epoch);

/* The callback that queues a hook's logs for the writers. Every list has it, on every rank, since
 * only rank 0 knows whether there is a writer. */
halay_status log_writers_queue_logs(void *user, const halay_event *event);
/* As training ends: writes what is queued if all ranks are here, and returns a failed write. */
halay_status log_writers_finish(halay_optimizer *optimizer);

#endif
