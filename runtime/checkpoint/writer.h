/* The thread that puts one checkpoint on the disk. It makes no MPI call, so it works at any thread
 * level and whatever the program does meanwhile: each rank leaves a receipt beside its files, and
 * rank 0's thread, once it has seen them all, writes the manifest and makes the switch. */
#ifndef HALAY_RUNTIME_CHECKPOINT_WRITER_H
#define HALAY_RUNTIME_CHECKPOINT_WRITER_H

#include "runtime/checkpoint/snapshot.h"

typedef enum writer_stage { WRITING, WRITTEN, ENDED } writer_stage;

typedef struct writer {
  const halay_checkpoints *checkpoints;
  char draft[PATH_MAX];
  int64_t step;
  snapshot files;
  json_t *receipt;  /* this rank's files, and its own share of the parts */
  json_t *manifest; /* on rank 0, without its files */

  pthread_t thread;
  bool has_thread;
  _Atomic writer_stage stage;
  _Atomic bool is_cancelled;
  /* The first is settled once WRITTEN, and the second once ENDED. */
  halay_status writing, publishing;
  char error[ERROR_TEXT_BYTES];
} writer;

void writer_start(writer *self);
/* It has not started, or has ENDED. */
void writer_free(writer *self);

#endif
