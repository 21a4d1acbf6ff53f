#include "runtime/checkpoint/async_save.h"

#include "collectives/mpi/lifetime.h"
#include "core/containers/hash.h"
#include "core/halayrun_protocol.h"
#include "core/os/threads.h"
#include "core/util.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/snapshots/store_client.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const double min_poll_seconds = 1e-3;
static const double max_poll_seconds = 0.05;

static const halay_context *context_of(const async_save *self) {
  return self->checkpoints->optimizer->context;
}

static halay_status write_file(const async_save *self, const char *name, const void *data,
                               size_t bytes) {
  if (self->is_snapshot)
    return store_client_write_file(context_of(self)->comm, self->temp_folder, name, data, bytes);
  char path[PATH_MAX];
  TRY(path_join(self->temp_folder, name, path));
  return file_write(path, data, bytes);
}

static halay_status write_files(async_save *self) {
  TRY(images_check_values(&self->files));
  if (!self->is_snapshot) TRY(folder_make(self->temp_folder));
  for (size_t i = 0; i < self->files.count; i++) {
    const file_image *one = &self->files.files[i];
    TRY(write_file(self, one->name, one->data, one->bytes));
    listed_file listed = {one->content, one->bytes, hash_bytes(one->data, one->bytes, 0)};
    TRY(manifest_list_file(json_object_get(self->fragment, "files"), one->name, listed));
  }
  self->fragment_text = json_to_text(self->fragment, JSON_COMPACT);
  return self->fragment_text ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
}

/* The failure is logged now, because the next collective call that reports it may be a long way
 * off. */
static void record_failure(async_save *self, halay_status status) {
  if (status == HALAY_OK || self->status != HALAY_OK) return;
  self->status = status;
  snprintf(self->error, sizeof self->error, "%s", halay_last_error());
  log_write(&context_of(self)->settings.log, HALAY_LOG_WARNING, "%s was not saved: %s",
            async_save_kind(self), self->error);
}

/* A rank that has failed sends an empty fragment, so that rank 0 never waits in vain. */
static void gather_fragments(async_save *self) {
  bool is_done = false;
  text_gather_advance(self->fragments, self->fragment_text ? self->fragment_text : "", &is_done);
  if (is_done) self->stage = COMPLETING;
}

static halay_status write_manifest(const async_save *self) {
  char *text = NULL;
  halay_status status = manifest_to_text(self->manifest, &text);
  if (status == HALAY_OK) status = write_file(self, MANIFEST_FILE, text, strlen(text));
  free(text);
  return status;
}

static halay_status complete_snapshot(const async_save *self, int64_t step) {
  const halay_checkpoints *checkpoints = self->checkpoints;
  char path[PATH_MAX];
  if (!checkpoints->options.loads_only) {
    TRY(checkpoint_path(checkpoints->folder, checkpoints->run.next_number, step, path));
    TRY(write_file(self, CHECKPOINT_PATH_FILE, path, strlen(path)));
  }
  return store_client_complete(context_of(self)->comm, self->temp_folder);
}

static halay_status complete_checkpoint(const async_save *self) {
  for (int rank = 0; rank < context_of(self)->topology->size; rank++) {
    const char *text = text_gather_from(self->fragments, rank);
    if (!text[0]) return HALAY_OK; /* That rank reports its own failure. */
    json_auto_t *fragment = NULL;
    TRY(json_parse_object("a receipt", text, strlen(text), &fragment));
    TRY(manifest_merge_fragment(self->manifest, fragment));
  }
  TRY(write_manifest(self));
  int64_t step = json_integer_value(json_object_get(self->manifest, "steps"));
  if (self->is_snapshot) return complete_snapshot(self, step);
  TRY(folder_add_checkpoint(self->checkpoints, self->temp_folder, step));
  folder_remove_stale_temp_folders(self->checkpoints->folder, self->temp_folder);
  return HALAY_OK;
}

static void end(async_save *self) {
  if (self->manifest && self->stage == COMPLETING) {
    record_failure(self, complete_checkpoint(self));
    if (!self->is_snapshot) folder_remove(self->temp_folder);
  }
  self->stage = ENDED;
}

static void *write_in_background(void *argument) {
  async_save *self = argument;
  pthread_setname_np(pthread_self(), "halay-writer");
  this_thread()->call = "halay_checkpoints_save";
  /* Without the lock, another temporary folder may belong to a running job. It is then removed only
   * after this job has added its checkpoint. */
  if (self->has_lock)
    folder_remove_stale_temp_folders(self->checkpoints->folder, self->temp_folder);
  record_failure(self, write_files(self));
  if (!self->is_snapshot) images_free(&self->files);
  self->stage = GATHERING;
  for (wait_clock clock = {0};
       self->stage == GATHERING && !comm_is_broken(context_of(self)->comm);) {
    if (self->thread_may_use_mpi) gather_fragments(self);
    if (self->stage == GATHERING)
      nap(fmin(min_poll_seconds + wait_clock_tick(&clock) / 20, max_poll_seconds));
  }
  end(self);
  return NULL;
}

void async_save_start(async_save *self) {
  self->thread_may_use_mpi = mpi_allows_threads();
  self->has_lock = !self->is_snapshot && folder_is_locked_by(self->checkpoints);
  self->has_thread = start_thread_without_signals(&self->thread, write_in_background, self) == 0;
  if (self->has_thread) return;
  record_failure(self, FAIL(HALAY_ERROR_RESOURCE, "cannot start a thread to write the checkpoint"));
  self->thread_may_use_mpi = false;
  self->stage = GATHERING;
}

void async_save_advance(async_save *self) {
  if (!self || self->thread_may_use_mpi || self->stage != GATHERING) return;
  gather_fragments(self);
  if (!self->has_thread && self->stage == COMPLETING) end(self);
}

void async_save_free(async_save *self) {
  if (!self) return;
  if (self->has_thread) pthread_join(self->thread, NULL);
  images_free(&self->files);
  text_gather_free(self->fragments);
  comm_free_buffer(context_of(self)->comm, self->fragment_text);
  json_decref(self->fragment);
  json_decref(self->manifest);
  free(self);
}
