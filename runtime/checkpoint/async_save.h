/* The background thread that writes one checkpoint. Each rank writes its files into one shared
 * temporary folder, and sends rank 0 a manifest fragment that lists them. Once rank 0 has all
 * fragments, it adds the manifest and renames the folder. No rank looks for another's files, since
 * NFS may report them missing for up to a minute. A snapshot is written in the same way, but each
 * rank's files go to its own host's store. */
#pragma once

#include "collectives/comm/text_gather.h"
#include "runtime/checkpoint/images.h"

typedef enum async_save_stage { WRITING, GATHERING, COMPLETING, ENDED } async_save_stage;

typedef struct async_save {
  halay_checkpoints *checkpoints;
  bool is_snapshot;
  char temp_folder[PATH_MAX]; /* or the snapshot's folder in the store */
  file_images files;
  json_t *fragment;    /* this rank's files and per-rank state */
  char *fragment_text; /* NULL if the files were not written */
  text_gather *fragments;
  json_t *manifest; /* on rank 0 only; the fragments add the files */

  pthread_t thread;
  bool has_lock, has_thread, thread_may_use_mpi;
  _Atomic async_save_stage stage;
  halay_status status; /* of this rank's own work, once ENDED */
  char error[ERROR_TEXT_BYTES];
} async_save;

static inline const char *async_save_kind(const async_save *self) {
  return self->is_snapshot ? "a snapshot" : "a checkpoint";
}

void async_save_start(async_save *self);
/* Where MPI allows only the program's thread to call it, that thread gathers the fragments through
 * this call. It does not wait. NULL is ignored. */
void async_save_advance(async_save *self);
/* The save must not have started, or must have reached ENDED. */
void async_save_free(async_save *self);
