#include "runtime/checkpoint/save.h"

#include "core/halayrun_protocol.h"
#include "core/util.h"
#include "runtime/checkpoint/async_save.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/snapshots/due.h"
#include "runtime/checkpoint/snapshots/store_client.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/checks/replica_check.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* ---- When a save is due. */

static const double default_seconds = 600;

bool save_has_interval(const halay_checkpoints *self) {
  return self->options.every_steps > 0 || self->options.every_seconds > 0;
}

/* Returns 0 if saves follow only the step count. */
static double seconds_of(const halay_checkpoints *self) {
  return save_has_interval(self) ? self->options.every_seconds : default_seconds;
}

void save_restart_interval(halay_checkpoints *self) {
  self->latest_step = self->optimizer->steps.taken;
  self->latest_time = now_seconds();
  self->due_step = 0;
  self->has_unsaved_changes = false;
  self->has_checkpoint = true;
}

void save_continue_interval(halay_checkpoints *self, const char *newest) {
  char path[PATH_MAX];
  struct stat facts;
  self->has_unsaved_changes = true;
  self->has_checkpoint = newest[0];
  self->latest_step = newest[0] ? checkpoint_step(newest) : -1;
  if (newest[0] && path_join(self->folder, newest, path) == HALAY_OK && stat(path, &facts) == 0)
    self->latest_time -= difftime(time(NULL), facts.st_mtime);
}

bool save_interval_has_passed(const halay_checkpoints *self) {
  return self && !self->options.loads_only && self->due_step == 0 && seconds_of(self) > 0 &&
         now_seconds() - self->latest_time >= seconds_of(self);
}

/* Optimizers that step one after another must save the same step, or they could not resume
 * together. One of them may already be past its chance to save this step, so they all save the
 * next. */
void save_choose_due_steps(const halay_optimizer *optimizer) {
  const list *all = &optimizer->context->optimizers;
  size_t folders = 0;
  for (size_t i = 0; i < all->count; i++)
    folders += ((const halay_optimizer *)all->items[i])->checkpoints != NULL;
  for (size_t i = 0; i < all->count; i++) {
    const halay_optimizer *one = all->items[i];
    if (!one->checkpoints || one->checkpoints->due_step > 0 || seconds_of(one->checkpoints) == 0)
      continue;
    int64_t taken =
        one->steps.taken < optimizer->steps.taken ? one->steps.taken : optimizer->steps.taken;
    one->checkpoints->due_step = taken + (folders > 1 ? 2 : 1);
  }
}

static bool is_due(const halay_checkpoints *self) {
  int64_t steps = self->optimizer->steps.taken;
  int64_t every = self->options.every_steps;
  if (self->optimizer->stop.is_agreed || (self->due_step > 0 && steps >= self->due_step))
    return true;
  if (every > 0) return steps / every > (self->latest_step > 0 ? self->latest_step / every : 0);
  /* With no options, the first save comes at once, to show early whether the disk has room. */
  return !save_has_interval(self) && !self->has_callback && !self->has_checkpoint;
}

static bool is_checkpoint_due(const halay_checkpoints *self) {
  const halay_optimizer *optimizer = self->optimizer;
  return !self->options.loads_only && !optimizer->steps.has_joined_ranks &&
         self->latest_step != optimizer->steps.taken && is_due(self);
}

bool halay_checkpoints_is_due(const halay_checkpoints *checkpoints) {
  REQUIRE_OR(checkpoints, false);
  return is_checkpoint_due(checkpoints) || snapshot_is_due(checkpoints);
}

/* ---- Before the first step or save. */

halay_status save_check_model_fits(halay_checkpoints *self) {
  size_t tensors = self->optimizer->model.params.count;
  if (self->options.loads_only || !is_all_committed(self->optimizer) ||
      self->fitting_tensors == tensors)
    return HALAY_OK;
  TRY(images_take(self, NULL, &(file_images){.is_dry_run = true}));
  TRY(manifest_check_size(self->optimizer));
  self->fitting_tensors = tensors;
  return HALAY_OK;
}

static halay_status check_locally(halay_checkpoints *self) {
  TRY(resume_check_setup(self));
  return save_check_model_fits(self);
}

/* Collective. The first call after an open, a load or a commit finds whatever would make the run
 * wrong or its saves fail, and claims the folder. */
static halay_status prepare_to_save(halay_checkpoints *self) {
  const halay_optimizer *optimizer = self->optimizer;
  if (self->loaded || self->agreed_tensors != optimizer->model.params.count)
    TRY(share_status(optimizer->context->comm, check_locally(self)));
  if (!self->run.is_claimed && !self->options.loads_only) TRY(folder_claim(self));
  json_decref(self->loaded);
  self->loaded = NULL;
  self->resumed_step = -1;
  self->agreed_tensors = optimizer->model.params.count;
  return HALAY_OK;
}

halay_status checkpoints_begin_step(halay_checkpoints *self) {
  if (!self) return HALAY_OK;
  async_save_advance(self->pending_save);
  async_save_advance(self->snapshots.pending);
  if (self->snapshots.must_report_resume && self->optimizer->context->topology->rank == 0) {
    char step[24];
    snprintf(step, sizeof step, "%" PRId64, self->snapshots.latest_step);
    daemon_tell(RANKS_BEGIN_TRAINING, 0, step);
  }
  self->snapshots.must_report_resume = false;
  return prepare_to_save(self);
}

/* ---- Saving, to the folder or as a snapshot. One of each may be in flight. */

typedef struct save_request {
  const char *call;
  const attachment_list *attached; /* may be NULL */
  bool is_snapshot;
  bool only_if_changed;
} save_request;

static async_save **pending_of(halay_checkpoints *self, bool is_snapshot) {
  return is_snapshot ? &self->snapshots.pending : &self->pending_save;
}

/* Unless `memory` is NULL, it gets the finished save's images, for the next save to reuse. */
static halay_status finish(halay_checkpoints *self, bool is_snapshot, file_images *memory) {
  async_save *pending = *pending_of(self, is_snapshot);
  if (!pending) return HALAY_OK;
  communicator *comm = self->optimizer->context->comm;
  for (wait_clock clock = {0}; pending->stage != ENDED;) {
    async_save_advance(pending);
    TRY(comm_idle(comm, &clock, is_snapshot ? OWN_SNAPSHOT : OWN_DISK));
  }
  if (comm_is_broken(comm)) return comm_repeat_fault(comm);
  halay_status status = pending->status;
  if (status != HALAY_OK)
    status = FAIL(status, "%s was not saved: %s", async_save_kind(pending), pending->error);
  status = share_status(comm, status);
  if (status != HALAY_OK && !is_snapshot) self->latest_step = -1;
  if (status == HALAY_OK && memory) {
    *memory = pending->files;
    pending->files = (file_images){0};
  }
  async_save_free(pending);
  *pending_of(self, is_snapshot) = NULL;
  return status;
}

halay_status checkpoints_finish(halay_checkpoints *self) {
  if (!self) return HALAY_OK;
  halay_status snapshot_status = finish(self, true, NULL);
  return first_failure(finish(self, false, NULL), snapshot_status);
}

static halay_status make_save(halay_checkpoints *self, save_request request, file_images *memory,
                              async_save **result) {
  const halay_optimizer *optimizer = self->optimizer;
  uint64_t unique_id = self->next_unique_id++;
  async_save *made = *result = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("a checkpoint");
  made->checkpoints = self;
  made->files = *memory;
  *memory = (file_images){0};
  made->is_snapshot = request.is_snapshot;
  TRY(request.is_snapshot
          ? store_client_snapshot_path(unique_id, optimizer->steps.taken, made->temp_folder)
          : temp_folder_path(self->folder, unique_id, made->temp_folder));
  TRY(images_take(self, request.attached, &made->files));
  TRY(text_gather_create(optimizer->context->comm, 2 * optimizer->number + request.is_snapshot,
                         &made->fragments));
  TRY(manifest_begin_fragment(self, &made->fragment));
  return optimizer->context->topology->rank == 0 ? manifest_describe(self, &made->manifest)
                                                 : HALAY_OK;
}

static halay_status start_save(halay_checkpoints *self, save_request request,
                               bool checks_replicas) {
  halay_optimizer *optimizer = self->optimizer;
  communicator *comm = optimizer->context->comm;
  /* Only one rank saves each tensor, so all replicas must be equal. */
  if (checks_replicas) TRY(replica_check_written(optimizer));
  file_images memory = {0};
  halay_status status = finish(self, request.is_snapshot, &memory);
  /* A job that is stopping tries this save even though the previous one failed. */
  if (status != HALAY_OK && (!optimizer->stop.is_agreed || comm_is_broken(comm))) return status;
  async_save *made = NULL;
  status = prepare_to_save(self);
  if (status == HALAY_OK) status = share_status(comm, make_save(self, request, &memory, &made));
  images_free(&memory);
  if (status != HALAY_OK) {
    async_save_free(made);
    return status;
  }
  if (request.is_snapshot) {
    self->snapshots.latest_step = optimizer->steps.taken;
    /* The snapshot that this process resumed from is about to be dropped. */
    unsetenv(SNAPSHOT_ENV);
    unsetenv(LOST_SNAPSHOT_ENV);
  } else {
    save_restart_interval(self);
  }
  async_save_start(*pending_of(self, request.is_snapshot) = made);
  return HALAY_OK;
}

/* A step that a GPU dropped as not finite may first be reported here. Such a step leaves the
 * weights intact, so a job that is stopping saves them before it returns the error. */
static halay_status save_if_finite(halay_checkpoints *self, save_request request,
                                   bool checks_replicas) {
  halay_optimizer *optimizer = self->optimizer;
  halay_status status = non_finite_check(optimizer);
  if (status == HALAY_OK) return start_save(self, request, checks_replicas);
  if (status != HALAY_ERROR_NOT_FINITE || optimizer->steps.non_finite.in_weights ||
      !optimizer->stop.is_agreed)
    return status;
  char reason[ERROR_TEXT_BYTES];
  snprintf(reason, sizeof reason, "%s", halay_last_error());
  request.is_snapshot &= self->options.loads_only;
  TRY(start_save(self, request, checks_replicas));
  TRY(checkpoints_finish(self));
  return FAIL(status, "%s", reason);
}

enum { NEEDS_REPLICA_CHECK = 1, HAS_CHANGES = 2, WANTS_RESTART = 4 };

static halay_status save(halay_checkpoints *self, save_request request) {
  halay_optimizer *optimizer = self->optimizer;
  communicator *comm = optimizer->context->comm;
  if (self->options.loads_only && !request.is_snapshot)
    return request.only_if_changed
               ? HALAY_OK
               : FAIL(HALAY_ERROR_ORDER, "%s: %s", request.call,
                      self->folder[0] ? "the folder was opened with loads_only"
                                      : "the checkpoints were opened with no folder");
  uint32_t flags = optimizer->layout.needs_replica_check ? NEEDS_REPLICA_CHECK | HAS_CHANGES : 0;
  if (!request.only_if_changed || self->has_unsaved_changes ||
      self->latest_step != optimizer->steps.taken)
    flags |= HAS_CHANGES;
  if (request.is_snapshot && snapshots_want_restart(self)) flags |= WANTS_RESTART;
  TRY(optimizer_check_call(
      optimizer, (call_check){.call = request.call,
                              .status = checkpoints_check_between_batches(optimizer, request.call),
                              .flags = flags}));
  for (int rank = 0; rank < optimizer->context->topology->size; rank++)
    flags |= call_headers(comm)[rank].flags;
  if (!(flags & HAS_CHANGES)) return HALAY_OK;
  /* The queued log rows are written now, since a resume from here will not repeat them. */
  TRY(log_queue_gather(&optimizer->log_queue, comm));
  this_thread()->has_no_deadline = optimizer->stop.is_agreed;
  TRY(save_if_finite(self, request, flags & NEEDS_REPLICA_CHECK));
  if (!(flags & WANTS_RESTART)) return HALAY_OK;
  TRY(checkpoints_finish(self));
  return store_client_await_restart(comm);
}

static halay_status save_as_exclusive_call(halay_checkpoints *self, save_request request) {
  op_engine *engine = self->optimizer->context->engine;
  TRY(engine_begin_exclusive_call(engine, request.call));
  return engine_end_exclusive_call(engine, save(self, request));
}

halay_status halay_checkpoints_save(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  return save_as_exclusive_call(checkpoints, (save_request){.call = __func__});
}

halay_status halay_checkpoints_save_attached(halay_checkpoints *checkpoints,
                                             const halay_attachment *attachments, size_t count) {
  REQUIRE(checkpoints);
  attachment_list attached = {attachments, count};
  return save_as_exclusive_call(checkpoints, (save_request){__func__, .attached = &attached});
}

halay_status halay_checkpoints_snapshot(halay_checkpoints *checkpoints,
                                        const halay_attachment *attachments, size_t count) {
  REQUIRE(checkpoints);
  TRY(snapshots_check_no_others(checkpoints));
  if (!store_client_path()) return HALAY_OK;
  attachment_list attached = {attachments, count};
  return save_as_exclusive_call(
      checkpoints, (save_request){__func__, attachments ? &attached : NULL, .is_snapshot = true});
}

halay_status checkpoints_save_if_changed(halay_checkpoints *self) {
  return save_as_exclusive_call(self,
                                (save_request){"halay_checkpoints_save", .only_if_changed = true});
}

static halay_status check_call_and_finish(halay_checkpoints *self) {
  TRY(optimizer_check_call(self->optimizer, (call_check){.call = "halay_checkpoints_wait"}));
  /* A run ends with this call, and with a deadline a slow disk would lose the last save. */
  this_thread()->has_no_deadline = true;
  return checkpoints_finish(self);
}

halay_status halay_checkpoints_wait(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  RETURN_AS_EXCLUSIVE_CALL(checkpoints->optimizer->context, check_call_and_finish(checkpoints));
}

halay_status halay_checkpoints_close(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  if (checkpoints->has_callback)
    return FAIL(HALAY_ERROR_ORDER, "%s: a callback saves to this folder", __func__);
  TRY(halay_checkpoints_wait(checkpoints));
  checkpoints_free(checkpoints->optimizer);
  return HALAY_OK;
}

/* All ranks agree on whether a save is due, so most calls need no communication. The snapshot comes
 * first, since a host that is being withdrawn may not last as long as a save to disk. */
halay_status halay_checkpoints_save_attached_if_due(halay_checkpoints *checkpoints,
                                                    const halay_attachment *attachments,
                                                    size_t count) {
  REQUIRE(checkpoints);
  const halay_optimizer *optimizer = checkpoints->optimizer;
  if (snapshot_is_due(checkpoints))
    TRY(halay_checkpoints_snapshot(checkpoints, attachments, count));
  if (is_checkpoint_due(checkpoints))
    TRY(attachments ? halay_checkpoints_save_attached(checkpoints, attachments, count)
                    : halay_checkpoints_save(checkpoints));
  return optimizer->stop.is_agreed && !optimizer->steps.has_joined_ranks
             ? halay_checkpoints_wait(checkpoints)
             : HALAY_OK;
}

halay_status halay_checkpoints_save_if_due(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  return halay_checkpoints_save_attached_if_due(checkpoints, NULL, 0);
}
