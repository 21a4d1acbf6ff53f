#include "runtime/checkpoint/writer.h"

#include "core/hash.h"
#include "core/threads.h"
#include "core/util.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const double shortest_nap_seconds = 1e-3;
static const double longest_nap_seconds = 0.05;

static const halay_context *context_of(const writer *self) {
  return self->checkpoints->optimizer->context;
}

static halay_status receipt_path(const writer *self, int rank, const char *ending,
                                 char path[PATH_MAX]) {
  char name[32];
  snprintf(name, sizeof name, "receipt-%d%s", rank, ending);
  return path_join(self->draft, name, path);
}

static halay_status write_files(const writer *self, json_t *listed) {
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

static halay_status leave_receipt(const writer *self, const char *text) {
  char partial[PATH_MAX];
  char path[PATH_MAX];
  if (!text) return OUT_OF_MEMORY("a checkpoint");
  TRY(receipt_path(self, context_of(self)->layout->rank, ".part", partial));
  TRY(receipt_path(self, context_of(self)->layout->rank, "", path));
  TRY(file_write(partial, text, strlen(text)));
  return rename(partial, path) == 0 ? HALAY_OK : CANNOT("make", path);
}

static halay_status write_shard(writer *self) {
  halay_status status = write_files(self, json_object_get(self->receipt, "files"));
  snapshot_free(&self->files);
  char *text = json_to_text(self->receipt, 0);
  if (status == HALAY_OK) status = leave_receipt(self, text);
  free(text);
  return status;
}

static halay_status collect_receipt(const writer *self, int rank) {
  char path[PATH_MAX];
  TRY(receipt_path(self, rank, "", path));
  for (wait_clock clock = {0}; !path_exists(path);) {
    if (self->is_cancelled) return HALAY_ERROR_ORDER;
    nap(fmin(shortest_nap_seconds + wait_clock_tick(&clock) / 20, longest_nap_seconds));
  }
  json_t *receipt = NULL;
  TRY(json_file_read(path, &receipt));
  unlink(path);
  halay_status status = manifest_take_receipt(self->manifest, receipt);
  json_decref(receipt);
  return status;
}

static halay_status publish(const writer *self) {
  for (int rank = 0; rank < context_of(self)->layout->size; rank++)
    TRY(collect_receipt(self, rank));
  TRY(manifest_write(self->manifest, self->draft));
  return folder_publish(self->checkpoints->folder, self->draft, self->step,
                        self->checkpoints->options.keep, self->checkpoints->last_foreign);
}

/* The next collective call reports it too, but that may be a long way off. */
static halay_status note(writer *self, halay_status status) {
  if (status == HALAY_OK || self->is_cancelled) return status;
  snprintf(self->error, sizeof self->error, "%s", halay_last_error());
  log_write(&context_of(self)->settings.log, HALAY_LOG_WARNING, "a checkpoint was not saved: %s",
            self->error);
  return status;
}

static void *run(void *argument) {
  writer *self = argument;
  pthread_setname_np(pthread_self(), "halay-writer");
  if (self->manifest) folder_remove_other_drafts(self->checkpoints->folder, self->draft);
  self->writing = note(self, write_shard(self));
  self->stage = WRITTEN;
  if (self->manifest && self->writing == HALAY_OK) self->publishing = note(self, publish(self));
  self->stage = ENDED;
  return NULL;
}

void writer_start(writer *self) {
  self->has_thread = start_quiet_thread(&self->thread, run, self) == 0;
  if (self->has_thread) return;
  self->writing =
      note(self, FAIL(HALAY_ERROR_RESOURCE, "cannot start a thread to write the checkpoint"));
  self->stage = ENDED;
}

void writer_free(writer *self) {
  if (!self) return;
  if (self->has_thread) pthread_join(self->thread, NULL);
  snapshot_free(&self->files);
  json_decref(self->receipt);
  json_decref(self->manifest);
  free(self);
}
