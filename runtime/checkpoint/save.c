/* The collective side of saving. */
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/replicas.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>

static halay_status await_stage(process_set *set, const writer *thread, writer_stage stage) {
  for (wait_clock clock = {0}; thread->stage < stage;) TRY(set_idle(set, &clock, OWN_DISK));
  return HALAY_OK;
}

static halay_status share_outcome(process_set *set, const writer *thread, halay_status own) {
  return agree_on_outcome(
      set, own == HALAY_OK ? own : FAIL(own, "a checkpoint was not saved: %s", thread->error));
}

halay_status checkpoints_finish(halay_checkpoints *self) {
  if (!self || !self->writer) return HALAY_OK;
  process_set *set = self->optimizer->context->set;
  writer *thread = self->writer;
  TRY(await_stage(set, thread, WRITTEN));
  halay_status status = share_outcome(set, thread, thread->writing);
  thread->is_cancelled = status != HALAY_OK;
  TRY(await_stage(set, thread, ENDED));
  if (status == HALAY_OK) status = share_outcome(set, thread, thread->publishing);
  if (status != HALAY_OK && thread->manifest) folder_remove(thread->draft);
  if (status != HALAY_OK) self->latest_step = -1;
  writer_free(thread);
  self->writer = NULL;
  return status;
}

static halay_status copy_everything(halay_checkpoints *self, writer **result) {
  uint64_t token = self->next_draft++;
  writer *made = *result = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("a checkpoint");
  made->checkpoints = self;
  made->step = self->optimizer->steps_taken;
  TRY(draft_path(self->folder, token, made->draft));
  TRY(snapshot_take(self, &made->files));
  TRY(manifest_begin_receipt(self, &made->receipt));
  return self->optimizer->context->layout->rank == 0 ? manifest_describe(self, &made->manifest)
                                                     : HALAY_OK;
}

/* On rank 0, before the first save. Neither finding is worth losing that save for. */
static void look_for_other_runs(halay_checkpoints *self) {
  const logger *log = &self->optimizer->context->settings.log;
  char newest[NAME_MAX + 1];
  self->lock = open(self->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (self->lock >= 0 && flock(self->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    log_write(log, HALAY_LOG_WARNING,
              "another job is saving to %.2000s; they will remove each other's checkpoints",
              self->folder);
  if (self->is_loaded || folder_find_newest(self->folder, newest) != HALAY_OK || !newest[0]) return;
  self->last_foreign = checkpoint_number(newest);
  log_write(log, HALAY_LOG_WARNING,
            "%.2000s has %s, which this run did not load; it stays, but this run's checkpoints "
            "will count as newer",
            self->folder, newest);
}

enum { NEEDS_REPLICA_CHECK = 1, HAS_NEWS = 2 };

static halay_status save(halay_checkpoints *self, const char *call, bool insists) {
  halay_optimizer *optimizer = self->optimizer;
  process_set *set = optimizer->context->set;
  uint32_t flags = optimizer->needs_replica_check ? NEEDS_REPLICA_CHECK | HAS_NEWS : 0;
  if (insists || self->has_news || self->latest_step != optimizer->steps_taken) flags |= HAS_NEWS;
  TRY(optimizer_agree(optimizer, (proposal){.call = call,
                                            .status = checkpoints_check_moment(optimizer, call),
                                            .flags = flags}));

  for (int rank = 0; rank < optimizer->context->layout->size; rank++)
    flags |= agreed_headers(set)[rank].flags;
  if (!(flags & HAS_NEWS)) return HALAY_OK;
  /* Each tensor comes from one rank, so all must hold the same. */
  if (flags & NEEDS_REPLICA_CHECK) TRY(replicas_check(optimizer));
  halay_status status = checkpoints_finish(self);
  /* That failure has been logged, and this is the last chance. */
  if (status != HALAY_OK && (!optimizer->should_stop || set_is_broken(set))) return status;
  if (!self->has_saved && optimizer->context->layout->rank == 0) look_for_other_runs(self);
  self->has_saved = true;
  writer *made = NULL;
  status = agree_on_outcome(set, copy_everything(self, &made));
  if (status != HALAY_OK) {
    writer_free(made);
    return status;
  }
  self->latest_step = optimizer->steps_taken;
  self->has_news = false;
  writer_start(self->writer = made);
  return HALAY_OK;
}

halay_status halay_checkpoints_save(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  RETURN_IN_TURN(checkpoints->optimizer->context, save(checkpoints, __func__, true));
}

halay_status checkpoints_save_news(halay_checkpoints *self) {
  engine *owner = self->optimizer->context->engine;
  TRY(engine_begin_turn(owner, "halay_checkpoints_save"));
  return engine_end_turn(owner, save(self, "halay_checkpoints_save", false));
}

static halay_status agree_and_finish(halay_checkpoints *self) {
  TRY(optimizer_agree(self->optimizer, (proposal){.call = "halay_checkpoints_wait"}));
  return checkpoints_finish(self);
}

halay_status halay_checkpoints_wait(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  RETURN_IN_TURN(checkpoints->optimizer->context, agree_and_finish(checkpoints));
}

/* All ranks count the same steps, so most calls need no exchange. */
halay_status halay_checkpoints_save_if_due(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  const halay_optimizer *optimizer = checkpoints->optimizer;
  int64_t every = checkpoints->options.every_steps;
  if (optimizer->has_joined_ranks) return HALAY_OK;
  bool is_due =
      optimizer->should_stop ||
      (every > 0 && optimizer->steps_taken / every >
                        (checkpoints->latest_step > 0 ? checkpoints->latest_step / every : 0));
  if (is_due && checkpoints->latest_step != optimizer->steps_taken)
    TRY(halay_checkpoints_save(checkpoints));
  return optimizer->should_stop ? halay_checkpoints_wait(checkpoints) : HALAY_OK;
}
