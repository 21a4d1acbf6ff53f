/* A callback on rank 0 that writes or shows the logs' means over the ranks. */
#pragma once

#include "callbacks/callbacks.h"

typedef struct log_writer log_writer;

/* A writer's own struct has this as its first field. */
struct log_writer {
  /* Runs in every hook, and says whether the hook's logs are to be written. */
  bool (*wants)(log_writer *self, const halay_event *event);
  /* Runs once the means are known, which may be after the callbacks are destroyed. */
  halay_status (*write)(log_writer *self, const halay_event *event);
  void (*destroy)(log_writer *self);

  int references; /* one for the callback list, and one for each queued row */
  bool has_warned;
};

/* Takes ownership of the writer, even on failure. */
halay_status log_writer_add(halay_callbacks *callbacks, log_writer *writer);

/* Records whether this rank will call halay_on_epoch_end, for steps to tell the other ranks. */
void log_writers_set_in_epoch(halay_callbacks *callbacks, bool is_in_epoch);

/* The callback that queues a hook's logs for the writers. Every callback list on every rank has
 * this callback, since only rank 0 knows whether there is a writer. */
halay_status log_writers_queue_logs(void *user, const halay_event *event);
/* Runs when training ends. Writes the queued rows if all ranks make this call, and returns the
 * error of any write that failed. */
halay_status log_writers_finish(halay_optimizer *optimizer);
