/* The thread that puts one checkpoint on the disk. Each rank writes its files into one draft, and
 * sends rank 0 a receipt that lists them. With all receipts, rank 0 publishes the draft. No rank
 * looks for another's files, since NFS may go on denying for a minute that they exist. */
#ifndef HALAY_RUNTIME_CHECKPOINT_ASYNC_SAVE_H
#define HALAY_RUNTIME_CHECKPOINT_ASYNC_SAVE_H

#include "collectives/comm/text_gather.h"
#include "runtime/checkpoint/snapshot.h"

typedef enum async_save_stage { WRITING, GATHERING, COMPLETING, ENDED } async_save_stage;

typedef struct async_save {
  halay_checkpoints *checkpoints;
  char temp_folder[PATH_MAX];
  int64_t step;
  snapshot files;
  json_t *fragment;    /* this rank's files, and its own share of the parts */
  char *fragment_text; /* NULL if they were not written */
  text_gather *fragments;
  json_t *manifest; /* on rank 0, without its files */

  pthread_t thread;
  bool has_lock, has_thread, thread_may_use_mpi;
  _Atomic async_save_stage stage;
  halay_status status; /* of this rank's own work, once ENDED */
  char error[ERROR_TEXT_BYTES];
} async_save;

void async_save_start(async_save *self);
/* For the program's thread, which moves the receipts along where MPI allows no other to. It does
 * not wait. NULL is ignored. */
void async_save_advance(async_save *self);
/* It has not started, or has ENDED. */
void async_save_free(async_save *self);

#endif
