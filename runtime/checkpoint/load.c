/* Loading. The ranks share out the checksums; each then reads all that it needs into host memory;
 * and only when all have done so does anything change. */

#include "core/util.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/weights.h"
#include "runtime/memory.h"
#include "runtime/replicas.h"
#include "runtime/state.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct loader {
  halay_checkpoints *checkpoints;
  halay_optimizer *optimizer;
  char checkpoint[PATH_MAX];
  char newest[NAME_MAX + 1];
  json_t *manifest;
  staged_weights weights;
  float *(*state)[STATE_SLOTS];  /* for each section, laid out as its own */
  size_t (*filled)[STATE_SLOTS]; /* for each trained tensor, how many elements have been read */
  list blobs;
} loader;

/* ---- State, from pieces that any plan may have cut. */

/* Returns NULL unless the name is "SLOT/FIRST/TENSOR", and the piece lies within that. */
static const halay_param *find_piece(const loader *self, const stored_tensor *piece, size_t *slot,
                                     size_t *first) {
  size_t length = strcspn(piece->name, "/");
  for (*slot = 0; *slot < STATE_SLOTS; ++*slot)
    if (strlen(slot_names[*slot]) == length && strncmp(piece->name, slot_names[*slot], length) == 0)
      break;
  if (*slot == STATE_SLOTS || piece->name[length] != '/') return NULL;
  char *end = NULL;
  *first = strtoull(piece->name + length + 1, &end, 10);
  const halay_param *param = *end == '/' ? halay_optimizer_find(self->optimizer, end + 1) : NULL;
  bool fits = param && param->kind != PARAM_VARIABLE && has_slot(param, *slot) &&
              piece->form.dtype == HALAY_F32 && *first <= param->length &&
              piece->length <= param->length - *first;
  return fits ? param : NULL;
}

static halay_status stage_piece(void *user, const safetensors *file, const stored_tensor *piece) {
  const loader *self = user;
  size_t slot = 0;
  size_t first = 0;
  const halay_param *param = find_piece(self, piece, &slot, &first);
  if (!param)
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s has '%.1100s', which is no part of this optimizer's state", file->path,
                piece->name);
  for (state_piece held = {0};
       state_next_piece(param, false, &held) && held.start < first + piece->length;) {
    size_t start = max_size(held.start, first);
    size_t end = min_size(held.end, first + piece->length);
    if (start >= end) continue;
    TRY(safetensors_read(file, piece, start - first, end - start,
                         self->state[param->section][slot] + held.stored + (start - held.start)));
    self->filled[param->tensor][slot] += end - start;
  }
  return HALAY_OK;
}

static halay_status begin_state(loader *self) {
  const halay_optimizer *optimizer = self->optimizer;
  self->state = calloc(optimizer->sections.count + 1, sizeof *self->state);
  self->filled = calloc(optimizer->trained.count + 1, sizeof *self->filled);
  if (!self->state || !self->filled) return OUT_OF_MEMORY("loading a checkpoint");
  for (size_t i = 0; i < optimizer->sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (section_at(optimizer, i)->state[slot])
        TRY(host_device.allocate(&host_device, section_at(optimizer, i)->state_bytes,
                                 "loading a checkpoint", (void **)&self->state[i][slot]));
  return HALAY_OK;
}

static halay_status check_state_complete(const loader *self) {
  for (size_t i = 0; i < self->optimizer->trained.count; i++) {
    const halay_param *param = trained_at(self->optimizer, i);
    size_t length = 0;
    for (state_piece held = {0}; state_next_piece(param, false, &held);)
      length += held.end - held.start;
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (has_slot(param, slot) && self->filled[i][slot] != length)
        return FAIL(HALAY_ERROR_FILE, "%.2000s does not have the state '%s' of '%s' exactly once",
                    self->checkpoint, slot_names[slot], param->name);
  }
  return HALAY_OK;
}

/* ---- Files. */

static halay_status stage_blob(void *user, const safetensors *file, const stored_tensor *tensor) {
  loader *self = user;
  blob *made = NULL;
  if (tensor->form.dtype != HALAY_U8)
    return FAIL(HALAY_ERROR_FILE, "%.2000s has '%.1100s', which is not a blob", file->path,
                tensor->name);
  TRY(list_reserve(&self->blobs));
  TRY(blob_create(tensor->name, tensor->bytes, &made));
  list_append(&self->blobs, made);
  return safetensors_read(file, tensor, 0, tensor->length, made->data);
}

static halay_status stage_file(void *user, const char *path, listed_file listed) {
  loader *self = user;
  if (strcmp(listed.holds, "weights") == 0) return weights_read_file(&self->weights, path);
  if (strcmp(listed.holds, "state") == 0) return safetensors_visit(path, stage_piece, self);
  return strcmp(listed.holds, "blobs") == 0 ? safetensors_visit(path, stage_blob, self) : HALAY_OK;
}

/* ---- The three phases. */

static halay_status verify(loader *self) {
  char path[PATH_MAX];
  TRY(folder_refuse_as_checkpoint(self->checkpoint));
  TRY(path_join(self->checkpoint, MANIFEST_FILE, path));
  TRY(manifest_read(path, &self->manifest));
  if (manifest_restore(self->checkpoints, self->manifest, false) != HALAY_OK)
    return failing_in(self->checkpoint, HALAY_ERROR_FILE);
  return manifest_verify_files(self->manifest, self->checkpoint, self->optimizer->context->layout,
                               NULL);
}

static halay_status stage(loader *self) {
  TRY(weights_begin(&self->weights));
  TRY(begin_state(self));
  TRY(manifest_for_each_file(self->manifest, self->checkpoint, stage_file, self));
  TRY(weights_check_complete(&self->weights, self->checkpoint));
  TRY(check_state_complete(self));
  return list_make_room(&self->checkpoints->blobs, self->blobs.count);
}

static halay_status install(loader *self) {
  halay_optimizer *optimizer = self->optimizer;
  TRY(weights_install(&self->weights));
  for (size_t i = 0; i < optimizer->sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (self->state[i][slot])
        TRY(memory_write(optimizer, section_at(optimizer, i)->state[slot], self->state[i][slot],
                         section_at(optimizer, i)->state_bytes));
  for (size_t i = 0; i < optimizer->trained.count; i++)
    state_drop_written(trained_at(optimizer, i));
  for (size_t i = 0; i < self->blobs.count; i++)
    blobs_put(&self->checkpoints->blobs, self->blobs.items[i]);
  self->blobs.count = 0;
  self->checkpoints->is_loaded = true;
  self->checkpoints->has_news = false;
  replicas_mark_all(optimizer, false);
  return manifest_restore(self->checkpoints, self->manifest, true);
}

/* Rank 0 looks, since hosts may see a folder's latest change at different times. */
static halay_status find_newest(loader *self) {
  const halay_context *context = self->optimizer->context;
  const char *folder = self->checkpoints->folder;
  TRY(agree_on_outcome(context->set, context->layout->rank == 0
                                         ? folder_find_newest(folder, self->newest)
                                         : HALAY_OK));
  TRY(set_broadcast(context->set, self->newest, sizeof self->newest, 0));
  return agree_on_outcome(
      context->set, self->newest[0] ? path_join(folder, self->newest, self->checkpoint) : HALAY_OK);
}

static halay_status load(loader *self, const char *path, bool *was_found) {
  process_set *set = self->optimizer->context->set;
  TRY(checkpoints_finish(self->checkpoints));
  if (path)
    snprintf(self->checkpoint, sizeof self->checkpoint, "%s", path);
  else
    TRY(find_newest(self));
  if (!path && !self->newest[0])
    return was_found
               ? HALAY_OK
               : FAIL(HALAY_ERROR_FILE, "%.2000s has no checkpoint", self->checkpoints->folder);
  halay_status status = agree_on_outcome(set, verify(self));
  if (status == HALAY_ERROR_FILE && !path)
    return FAIL(status, "%s; to use an older checkpoint, or none, move this one away",
                halay_last_error());
  TRY(status);
  TRY(agree_on_outcome(set, stage(self)));
  TRY(install(self));
  LOG_ONCE(self->optimizer->context, HALAY_LOG_INFO, "loaded %.2000s", self->checkpoint);
  if (was_found) *was_found = true;
  return HALAY_OK;
}

static void free_loader(loader *self) {
  if (!self) return;
  const halay_optimizer *optimizer = self->optimizer;
  for (size_t i = 0; self->state && i < optimizer->sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      host_device.release(&host_device, self->state[i][slot],
                          section_at(optimizer, i)->state_bytes);
  free(self->state);
  free(self->filled);
  weights_free(&self->weights);
  list_clear(&self->blobs, free);
  json_decref(self->manifest);
  set_free(optimizer->context->set, self);
}

static void describe_path(const void *path, facts *out) {
  facts_add(out, "%.1400s", path ? (const char *)path : "the newest checkpoint");
}

static halay_status agree_and_load(halay_checkpoints *checkpoints, const char *call,
                                   const char *path, bool *was_found) {
  halay_optimizer *optimizer = checkpoints->optimizer;
  loader *self = malloc(sizeof *self);
  if (self) *self = (loader){checkpoints, optimizer, .weights.optimizer = optimizer};
  halay_status status =
      self ? checkpoints_check_moment(optimizer, call) : OUT_OF_MEMORY("loading a checkpoint");
  status = optimizer_agree(
      optimizer,
      (proposal){.call = call, .status = status, .describe = describe_path, .argument = path});
  if (status == HALAY_OK) status = load(self, path, was_found);
  free_loader(self);
  return status;
}

halay_status halay_checkpoints_load(halay_checkpoints *checkpoints, const char *path,
                                    bool *was_found) {
  REQUIRE(checkpoints);
  if (was_found) *was_found = false;
  RETURN_IN_TURN(checkpoints->optimizer->context,
                 agree_and_load(checkpoints, __func__, path, was_found));
}
