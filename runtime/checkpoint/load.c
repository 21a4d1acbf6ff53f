/* halay_checkpoints_load: which checkpoint to load. */
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/loader.h"
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/run.h"

#include <stdio.h>
#include <stdlib.h>

/* A job that only loads can lose the newest checkpoint to the pruning of the job that saves. */
enum { MAX_RESTARTS = 10 };

enum { IS_DAMAGED = 1, IS_GONE = 2 };

/* This is allocated, since MPI may still write to it after a missed deadline. */
typedef struct search {
  halay_checkpoints *checkpoints;
  char newest[NAME_MAX + 1];
  char name[NAME_MAX + 1], path[PATH_MAX]; /* of the one to try */
  uint8_t load_failures;                   /* of all ranks, about that one */
} search;

/* Rank 0 looks, since hosts may see a folder's latest change at different times. */
static halay_status find(search *self, uint64_t limit) {
  const halay_context *context = self->checkpoints->optimizer->context;
  const char *folder = self->checkpoints->folder;
  TRY(share_status(context->comm, context->topology->rank == 0
                                      ? folder_find_newest(folder, limit, self->name)
                                      : HALAY_OK));
  TRY(comm_broadcast(context->comm, self->name, sizeof self->name, 0));
  if (limit == UINT64_MAX) memcpy(self->newest, self->name, sizeof self->name);
  return share_status(context->comm, path_join(folder, self->name, self->path));
}

static halay_status try_found(search *self, bool is_resume) {
  const halay_context *context = self->checkpoints->optimizer->context;
  bool is_damaged = false;
  self->load_failures = 0;
  halay_status status = loader_load(self->checkpoints, self->path, is_resume, &is_damaged);
  if (status != HALAY_ERROR_FILE) return status;
  if (is_damaged) self->load_failures |= IS_DAMAGED;
  if (context->topology->rank == 0 && !path_exists(self->path)) self->load_failures |= IS_GONE;
  return first_failure(comm_merge_bits(context->comm, &self->load_failures, 1), status);
}

/* Damaged checkpoints are set aside only once an older one has loaded. Otherwise the next start
 * would find an empty folder, and train from scratch. */
static halay_status load_newest_whole(search *self, bool is_resume) {
  const halay_context *context = self->checkpoints->optimizer->context;
  const char *folder = self->checkpoints->folder;
  halay_status status = try_found(self, is_resume);
  for (int restarts = 0; status == HALAY_ERROR_FILE && self->load_failures;) {
    char reason[ERROR_TEXT_BYTES];
    snprintf(reason, sizeof reason, "%s", halay_last_error());
    bool is_gone = self->load_failures & IS_GONE;
    if (is_gone && ++restarts > MAX_RESTARTS) return status;
    TRY(find(self, is_gone ? UINT64_MAX : checkpoint_number(self->name)));
    if (!self->name[0])
      return FAIL(status, "%s; the folder has no whole checkpoint, so empty it to start afresh",
                  reason);
    if (!is_gone) LOG_ONCE(context, HALAY_LOG_WARNING, "%s; going back to %s", reason, self->name);
    status = try_found(self, is_resume);
  }
  if (status == HALAY_OK && context->topology->rank == 0 && strcmp(self->name, self->newest) != 0 &&
      !self->checkpoints->options.loads_only && !folder_is_claimed_by_another(self->checkpoints))
    folder_mark_damaged(folder, checkpoint_number(self->name) + 1, checkpoint_number(self->newest));
  return status;
}

static halay_status load(search *self, const char *path, bool *was_found) {
  halay_checkpoints *to = self->checkpoints;
  const halay_context *context = to->optimizer->context;
  bool is_resume = !path && !to->options.loads_only;
  TRY(checkpoints_finish(to));
  /* A job that only evaluates takes no step that would carry its logs. */
  TRY(log_queue_gather(&to->optimizer->log_queue, context->comm));
  TRY(find(self, UINT64_MAX));
  if (path) {
    TRY(loader_load(to, path, false, &(bool){false}));
  } else if (self->newest[0]) {
    TRY(load_newest_whole(self, is_resume));
  } else {
    if (!was_found) return FAIL(HALAY_ERROR_FILE, "%.2000s has no checkpoint", to->folder);
    TRY(share_status(context->comm,
                     is_resume ? resume_check_step(to, to->optimizer->steps.taken) : HALAY_OK));
  }
  to->resumed_step = is_resume ? to->optimizer->steps.taken : -1;
  if (!path && !self->newest[0]) return HALAY_OK;
  folder_continue_run(to, path, to->loaded, self->newest);
  LOG_ONCE(context, HALAY_LOG_INFO, "loaded %.2000s", path ? path : self->path);
  if (was_found) *was_found = true;
  return HALAY_OK;
}

static void describe_path(const void *path, mismatch_details *out) {
  details_add(out, "%.1400s", path ? (const char *)path : "the newest checkpoint");
}

static halay_status check_call_and_load(halay_checkpoints *checkpoints, const char *call,
                                        const char *path, bool *was_found) {
  halay_optimizer *optimizer = checkpoints->optimizer;
  search *self = calloc(1, sizeof *self);
  if (self) self->checkpoints = checkpoints;
  halay_status status = self ? checkpoints_check_between_batches(optimizer, call)
                             : OUT_OF_MEMORY("loading a checkpoint");
  status = optimizer_check_call(
      optimizer,
      (call_check){.call = call, .status = status, .describe = describe_path, .argument = path});
  if (status == HALAY_OK) status = load(self, path, was_found);
  comm_free_buffer(optimizer->context->comm, self);
  return status;
}

halay_status halay_checkpoints_load(halay_checkpoints *checkpoints, const char *path,
                                    bool *was_found) {
  REQUIRE(checkpoints);
  if (was_found) *was_found = false;
  RETURN_AS_EXCLUSIVE_CALL(checkpoints->optimizer->context,
                           check_call_and_load(checkpoints, __func__, path, was_found));
}
