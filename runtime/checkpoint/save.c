/* The collective side of saving. */
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/replicas.h"

#include <stdlib.h>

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
  return self->optimizer->context->layout->rank == 0 ? manifest_describe(self, &made->manifest)
                                                     : HALAY_OK;
}

static halay_status save(halay_checkpoints *self, const char *call) {
  halay_optimizer *optimizer = self->optimizer;
  process_set *set = optimizer->context->set;
  TRY(optimizer_agree(optimizer, (proposal){.call = call,
                                            .status = checkpoints_check_moment(optimizer, call),
                                            .flags = optimizer->needs_replica_check}));
  /* Each tensor comes from one rank, so all must hold the same. */
  bool needs_check = false;
  for (int rank = 0; rank < optimizer->context->layout->size; rank++)
    needs_check |= agreed_headers(set)[rank].flags;
  if (needs_check) TRY(replicas_check(optimizer));
  TRY(checkpoints_finish(self));
  writer *made = NULL;
  halay_status status = agree_on_outcome(set, copy_everything(self, &made));
  if (status != HALAY_OK) {
    writer_free(made);
    return status;
  }
  self->latest_step = optimizer->steps_taken;
  json_decref(self->loaded_parts);
  self->loaded_parts = NULL;
  writer_start(self->writer = made);
  return HALAY_OK;
}

halay_status halay_checkpoints_save(halay_checkpoints *checkpoints) {
  REQUIRE(checkpoints);
  RETURN_IN_TURN(checkpoints->optimizer->context, save(checkpoints, __func__));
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
  bool is_due = optimizer->should_stop || (every > 0 && optimizer->steps_taken % every == 0);
  if (is_due && checkpoints->latest_step != optimizer->steps_taken)
    TRY(halay_checkpoints_save(checkpoints));
  return optimizer->should_stop ? halay_checkpoints_wait(checkpoints) : HALAY_OK;
}
