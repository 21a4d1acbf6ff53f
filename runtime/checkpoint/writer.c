#include "runtime/checkpoint/writer.h"

#include "core/containers/hash.h"
#include "core/os/threads.h"
#include "core/util.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/run.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const double shortest_nap_seconds = 1e-3;
static const double longest_nap_seconds = 0.05;

static const halay_context *context_of(const writer *self) {
  return self->checkpoints->optimizer->context;
}

static halay_status write_files(const writer *self, json_t *listed) {
  TRY(snapshot_check_values(&self->files));
  TRY(folder_make(self->draft));
  for (const file_image *one = self->files.files; one < self->files.files + self->files.count;
       one++) {
    char path[PATH_MAX];
    TRY(path_join(self->draft, one->name, path));
    TRY(file_write(path, one->data, one->bytes));
    TRY(manifest_list_file(
        listed, one->name,
        (listed_file){one->holds, one->bytes, hash_bytes(one->data, one->bytes, 0)}));
  }
  return HALAY_OK;
}

static halay_status write_shard(writer *self) {
  halay_status status = write_files(self, json_object_get(self->receipt, "files"));
  snapshot_free(&self->files);
  TRY(status);
  self->receipt_text = json_to_text(self->receipt, JSON_COMPACT);
  return self->receipt_text ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
}

/* The next collective call reports a failure too, but that may be a long way off. */
static void note(writer *self, halay_status status) {
  if (status == HALAY_OK || self->status != HALAY_OK) return;
  self->status = status;
  snprintf(self->error, sizeof self->error, "%s", halay_last_error());
  log_write(&context_of(self)->settings.log, HALAY_LOG_WARNING, "a checkpoint was not saved: %s",
            self->error);
}

/* A rank that has failed sends an empty receipt, so that rank 0 never waits in vain. */
static void gather_receipts(writer *self) {
  bool is_done = false;
  text_gather_advance(self->receipts, self->receipt_text ? self->receipt_text : "", &is_done);
  if (is_done) self->stage = PUBLISHING;
}

static halay_status take_receipt(const writer *self, const char *text) {
  json_t *receipt = NULL;
  halay_status status = json_parse_object("a receipt", text, strlen(text), &receipt);
  if (status == HALAY_OK) status = manifest_take_receipt(self->manifest, receipt);
  json_decref(receipt);
  return status;
}

static halay_status publish(const writer *self) {
  for (int rank = 0; rank < context_of(self)->topology->size; rank++) {
    const char *text = text_gather_from(self->receipts, rank);
    if (!text[0]) return HALAY_OK; /* that rank reports its own failure */
    TRY(take_receipt(self, text));
  }
  TRY(run_publish(self->checkpoints, self->draft, self->manifest, self->step));
  folder_remove_other_drafts(self->checkpoints->folder, self->draft);
  return HALAY_OK;
}

static void end(writer *self) {
  if (self->manifest && self->stage == PUBLISHING) {
    note(self, publish(self));
    folder_remove(self->draft);
  }
  self->stage = ENDED;
}

static void *write_in_background(void *argument) {
  writer *self = argument;
  pthread_setname_np(pthread_self(), "halay-writer");
  this_thread()->call = "halay_checkpoints_save";
  /* Without the lock, another draft may be a live job's until this job has published first. */
  if (self->has_lock) folder_remove_other_drafts(self->checkpoints->folder, self->draft);
  note(self, write_shard(self));
  self->stage = GATHERING;
  for (wait_clock clock = {0};
       self->stage == GATHERING && !comm_is_broken(context_of(self)->comm);) {
    if (self->thread_may_use_mpi) gather_receipts(self);
    if (self->stage == GATHERING)
      nap(fmin(shortest_nap_seconds + wait_clock_tick(&clock) / 20, longest_nap_seconds));
  }
  end(self);
  return NULL;
}

void writer_start(writer *self) {
  self->thread_may_use_mpi = mpi_allows_threads();
  self->has_lock = self->checkpoints->run.lock >= 0;
  self->has_thread = start_quiet_thread(&self->thread, write_in_background, self) == 0;
  if (self->has_thread) return;
  note(self, FAIL(HALAY_ERROR_RESOURCE, "cannot start a thread to write the checkpoint"));
  self->thread_may_use_mpi = false;
  self->stage = GATHERING;
}

void writer_advance(writer *self) {
  if (!self || self->thread_may_use_mpi || self->stage != GATHERING) return;
  gather_receipts(self);
  if (!self->has_thread && self->stage == PUBLISHING) end(self);
}

void writer_free(writer *self) {
  if (!self) return;
  if (self->has_thread) pthread_join(self->thread, NULL);
  snapshot_free(&self->files);
  text_gather_free(self->receipts);
  comm_free_buffer(context_of(self)->comm, self->receipt_text);
  json_decref(self->receipt);
  json_decref(self->manifest);
  free(self);
}
