/* halay_checkpoints_load. A load has three phases: the ranks divide the files among them and verify
 * the checksums; each rank stages all that it needs in host memory; and only when all have done so
 * does any rank install it. */
#include "core/device/dtype.h"
#include "core/halayrun_protocol.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/save.h"
#include "runtime/checkpoint/snapshots/due.h"
#include "runtime/checkpoint/weights.h"
#include "runtime/memory.h"
#include "runtime/sharding/state.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/step.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct loader {
  halay_checkpoints *checkpoints;
  halay_optimizer *optimizer;
  const char *checkpoint;
  const halay_attachment_reader *reader; /* NULL unless the weights go to a framework */
  json_t *manifest, *tracked_names;
  staged_weights weights;
  float *(*state)[STATE_SLOTS];  /* for each section, in the same layout as its state */
  size_t (*filled)[STATE_SLOTS]; /* for each trained tensor, how many elements have been read */
} loader;

/* ---- Optimizer state. The job that saved may have sharded it in any way. */

/* Reads a name of the form "SLOT/FIRST/TENSOR". Returns NULL if the optimizer has no such tensor.
 */
static const halay_param *param_of_piece(const loader *self, const char *name, size_t *first) {
  const char *slash = strchr(name, '/');
  char *end = NULL;
  if (!slash) return NULL;
  *first = strtoull(slash + 1, &end, 10);
  return *end == '/' ? halay_optimizer_find(self->optimizer, end + 1) : NULL;
}

/* Returns false unless the piece lies within one of the tensor's slots. */
static bool find_slot(const halay_param *param, const stored_tensor *piece, size_t first,
                      size_t *slot) {
  size_t length = strcspn(piece->name, "/");
  if (param->kind == PARAM_VARIABLE) return false;
  for (*slot = 0; *slot < STATE_SLOTS; ++*slot) {
    const char *name = slot_name(param, *slot);
    if (name && strlen(name) == length && strncmp(piece->name, name, length) == 0) break;
  }
  return *slot < STATE_SLOTS && piece->spec.dtype == HALAY_F32 && first <= param->length &&
         piece->spec.length <= param->length - first;
}

static halay_status stage_piece(void *user, const safetensors *file, const stored_tensor *piece) {
  const loader *self = user;
  size_t slot = 0;
  size_t first = 0;
  const halay_param *param = param_of_piece(self, piece->name, &first);
  if (!param && self->reader) return HALAY_OK;
  if (!param || !find_slot(param, piece, first, &slot))
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s has '%.1100s', which is no part of this optimizer's state", file->path,
                piece->name);
  for (state_piece held = {0};
       state_next_piece(param, false, &held) && held.start < first + piece->spec.length;) {
    size_t start = max_size(held.start, first);
    size_t end = min_size(held.end, first + piece->spec.length);
    if (start >= end) continue;
    float *state = self->state[param->layout.section][slot] + held.stored;
    TRY(safetensors_read(file, piece, start - first, end - start, state + (start - held.start)));
    self->filled[param->tensor][slot] += end - start;
  }
  return HALAY_OK;
}

static halay_status begin_state(loader *self) {
  const halay_optimizer *optimizer = self->optimizer;
  self->state = calloc(optimizer->layout.sections.count + 1, sizeof *self->state);
  self->filled = calloc(optimizer->model.trained.count + 1, sizeof *self->filled);
  if (!self->state || !self->filled) return OUT_OF_MEMORY("loading a checkpoint");
  for (size_t i = 0; i < optimizer->layout.sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (section_at(optimizer, i)->state[slot])
        TRY(host_allocator.allocate(&host_allocator, section_at(optimizer, i)->state_bytes,
                                    "loading a checkpoint", (void **)&self->state[i][slot]));
  return HALAY_OK;
}

static halay_status check_state_complete(const loader *self) {
  for (size_t i = 0; i < self->optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(self->optimizer, i);
    size_t length = 0;
    bool is_saved = json_object_get(json_object_get(self->manifest, "tensors"), param->name);
    for (state_piece held = {0}; is_saved && state_next_piece(param, false, &held);)
      length += held.end - held.start;
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (slot_name(param, slot) && self->filled[i][slot] != length)
        return FAIL(HALAY_ERROR_FILE, "%.2000s does not have the state '%s' of '%s' exactly once",
                    self->checkpoint, slot_name(param, slot), param->name);
  }
  return HALAY_OK;
}

/* ---- Files. */

static halay_status stage_weight(void *user, const safetensors *file, const stored_tensor *tensor) {
  loader *self = user;
  const halay_param *param = halay_optimizer_find(self->optimizer, tensor->name);
  return param ? weights_read_tensor(&self->weights, param, file, tensor->name) : HALAY_OK;
}

static halay_status stage_blob(void *user, const safetensors *file, const stored_tensor *tensor) {
  const loader *self = user;
  blob *made = NULL;
  if (tensor->spec.dtype != HALAY_U8)
    return FAIL(HALAY_ERROR_FILE, "%.2000s has '%.1100s', which is not a blob", file->path,
                tensor->name);
  TRY(blobs_stage(&self->checkpoints->blobs, tensor->name, tensor->bytes, &made));
  return safetensors_read(file, tensor, 0, tensor->spec.length, made->staged.data);
}

typedef struct attachment_file {
  const halay_attachment_reader *reader;
  bool has_weights;
} attachment_file;

static halay_status stage_attachment(void *user, const safetensors *file,
                                     const stored_tensor *tensor) {
  const attachment_file *self = user;
  const tensor_spec *spec = &tensor->spec;
  if (!dtype_is_valid(spec->dtype))
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s has '%.1100s' with a type or shape that Halay cannot read", file->path,
                tensor->name);
  void *to = self->reader->get_buffer(self->reader->user,
                                      &(halay_attachment){HALAY_ATTACHMENT_DEFAULTS, tensor->name,
                                                          spec->dtype, spec->ndim, spec->shape,
                                                          .is_weights = self->has_weights});
  return to ? safetensors_read(file, tensor, 0, spec->length, to) : HALAY_OK;
}

static halay_status stage_attachments(void *user, const char *path, listed_file listed) {
  attachment_file file = {((const loader *)user)->reader, strcmp(listed.content, "weights") == 0};
  if (!file.has_weights && strcmp(listed.content, "attachments") != 0) return HALAY_OK;
  return safetensors_visit(path, stage_attachment, &file);
}

static halay_status stage_file(void *user, const char *path, listed_file listed) {
  if (strcmp(listed.content, "weights") == 0 && !((const loader *)user)->reader)
    return safetensors_visit(path, stage_weight, user);
  if (strcmp(listed.content, "state") == 0) return safetensors_visit(path, stage_piece, user);
  if (strcmp(listed.content, "blobs") == 0) return safetensors_visit(path, stage_blob, user);
  return HALAY_OK;
}

/* ---- The three phases. */

static halay_status check_manifest(const loader *self) {
  if (manifest_restore(self->checkpoints, self->manifest, self->reader != NULL, false) == HALAY_OK)
    return HALAY_OK;
  return prefix_error(self->checkpoint, HALAY_ERROR_FILE);
}

static halay_status verify(loader *self, bool *is_damaged) {
  TRY(folder_refuse_as_checkpoint(self->checkpoint));
  TRY(manifest_verify(self->checkpoint, self->optimizer->context->topology, NULL, &self->manifest,
                      is_damaged));
  return self->reader ? HALAY_OK : check_manifest(self);
}

static halay_status stage(loader *self) {
  /* The reader checks first, since it can name a difference in the framework's own words. */
  if (self->reader) {
    TRY(manifest_for_each_file(self->manifest, self->checkpoint, stage_attachments, self));
    TRY(prefix_error(self->checkpoint, self->reader->check(self->reader->user)));
    TRY(check_manifest(self));
  }
  TRY(weights_begin(&self->weights));
  TRY(begin_state(self));
  TRY(manifest_for_each_file(self->manifest, self->checkpoint, stage_file, self));
  if (!self->reader) TRY(weights_check_complete(&self->weights, self->checkpoint));
  TRY(check_state_complete(self));
  self->tracked_names = json_object();
  for (size_t i = 0; i < self->optimizer->tracked_states.count; i++) {
    const tracked_state *tracked = self->optimizer->tracked_states.items[i];
    self->tracked_names = json_with_field(self->tracked_names, tracked->name, json_true());
  }
  return self->tracked_names ? HALAY_OK : OUT_OF_MEMORY("loading a checkpoint");
}

static halay_status install(loader *self) {
  halay_optimizer *optimizer = self->optimizer;
  TRY(non_finite_forget(optimizer));
  TRY(weights_install(&self->weights));
  for (size_t i = 0; i < optimizer->layout.sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (self->state[i][slot])
        TRY(memory_write(optimizer, section_at(optimizer, i)->state[slot], self->state[i][slot],
                         section_at(optimizer, i)->state_bytes));
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      state_drop_written(trained_at(optimizer, i), slot);
  state_mark_all(optimizer, false);
  TRY(manifest_restore(self->checkpoints, self->manifest, self->reader != NULL, true));
  step_resume_from(optimizer, json_integer_value(json_object_get(self->manifest, "steps")),
                   json_integer_value(json_object_get(self->manifest, "applied_steps")));
  save_restart_interval(self->checkpoints);
  self->checkpoints->snapshots.latest_step = optimizer->steps.taken;
  json_decref(self->checkpoints->loaded);
  json_decref(self->checkpoints->restored_names);
  self->checkpoints->loaded = json_incref(self->manifest);
  self->checkpoints->restored_names = json_incref(self->tracked_names);
  return HALAY_OK;
}

static halay_status run_phases(loader *self, bool is_resume, bool *is_damaged) {
  communicator *comm = self->optimizer->context->comm;
  TRY(share_status(comm, verify(self, is_damaged)));
  int64_t step = json_integer_value(json_object_get(self->manifest, "steps"));
  TRY(share_status(comm, is_resume ? resume_check_step(self->checkpoints, step) : HALAY_OK));
  TRY(share_status(comm, stage(self)));
  return install(self);
}

static void free_loader(loader *self) {
  const halay_optimizer *optimizer = self->optimizer;
  for (size_t i = 0; self->state && i < optimizer->layout.sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      host_allocator.release(&host_allocator, self->state[i][slot],
                             section_at(optimizer, i)->state_bytes);
  free(self->state);
  free(self->filled);
  weights_free(&self->weights);
  json_decref(self->manifest);
  json_decref(self->tracked_names);
}

/* Collective. With `is_resume`, the step must be the one that other optimizers resumed from.
 * `is_damaged` becomes true on a rank that finds damage. */
static halay_status load_checkpoint(halay_checkpoints *to, const halay_attachment_reader *reader,
                                    const char *checkpoint, bool is_resume, bool *is_damaged) {
  loader self = {to, to->optimizer, checkpoint, reader, .weights.optimizer = to->optimizer};
  halay_status status = run_phases(&self, is_resume, is_damaged);
  for (blob *one = to->blobs; one; one = one->hh.next) blob_settle(one, status == HALAY_OK);
  free_loader(&self);
  return status;
}

/* ---- Choosing the checkpoint. */

/* While a job loads the newest checkpoint, another job that saves may prune it. The search then
 * restarts. */
enum { MAX_RESTARTS = 10 };

enum { IS_DAMAGED = 1, IS_GONE = 2 };

/* This lives on the heap, since MPI may still write to it after a missed deadline. */
typedef struct search {
  halay_checkpoints *checkpoints;
  const halay_attachment_reader *reader;
  char newest[NAME_MAX + 1];
  char name[NAME_MAX + 1], path[PATH_MAX]; /* of the checkpoint to try */
  uint8_t load_failures;                   /* IS_DAMAGED and IS_GONE, merged over all ranks */
} search;

/* Only rank 0 lists the folder, since hosts may see its latest change at different times. */
static halay_status find(search *self, uint64_t limit) {
  const halay_context *context = self->checkpoints->optimizer->context;
  const char *folder = self->checkpoints->folder;
  bool is_root = context->topology->rank == 0;
  TRY(share_status(context->comm,
                   is_root ? folder_find_newest(folder, limit, self->name) : HALAY_OK));
  TRY(comm_broadcast(context->comm, self->name, sizeof self->name, 0));
  if (limit == UINT64_MAX) memcpy(self->newest, self->name, sizeof self->name);
  return share_status(context->comm, path_join(folder, self->name, self->path));
}

static halay_status try_found(search *self, bool is_resume) {
  const halay_context *context = self->checkpoints->optimizer->context;
  bool is_damaged = false;
  self->load_failures = 0;
  halay_status status =
      load_checkpoint(self->checkpoints, self->reader, self->path, is_resume, &is_damaged);
  if (status != HALAY_ERROR_FILE) return status;
  if (is_damaged) self->load_failures |= IS_DAMAGED;
  if (context->topology->rank == 0 && !path_exists(self->path)) self->load_failures |= IS_GONE;
  return first_failure(comm_merge_bits(context->comm, &self->load_failures, 1), status);
}

/* Damaged checkpoints are renamed only after an older one has loaded. Otherwise the next start
 * could find an empty folder, and train from scratch. */
static halay_status load_newest_intact(search *self, bool is_resume) {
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

/* Returns NULL unless the program asks for the snapshot, or its snapshots are automatic and the
 * folder has nothing newer. A path that is loaded before any step is where the job first began, so
 * the snapshot replaces that too. */
static const char *choose_snapshot(const search *self, const char *path) {
  const char *snapshot = getenv(SNAPSHOT_ENV);
  if (!snapshot || !snapshot[0]) return NULL;
  bool is_automatic = self->checkpoints->options.snapshot_every_steps > 0;
  bool is_at_start = is_automatic && self->checkpoints->optimizer->steps.taken == 0;
  if (path) return is_at_start || strcmp(path, snapshot) == 0 ? snapshot : NULL;
  bool is_newer = checkpoint_step(snapshot) >= checkpoint_step(self->newest) ||
                  self->checkpoints->options.loads_only;
  return is_automatic && is_newer ? snapshot : NULL;
}

static halay_status load_snapshot(search *self, const char *snapshot, bool *was_found) {
  halay_checkpoints *to = self->checkpoints;
  TRY(load_checkpoint(to, self->reader, snapshot, false, &(bool){false}));
  to->resumed_step = to->optimizer->steps.taken;
  to->snapshots.must_report_resume = true;
  folder_continue_run(to, NULL, self->newest);
  save_continue_interval(to, self->newest);
  if (was_found) *was_found = true;
  return HALAY_OK;
}

static halay_status load(search *self, const char *path, bool *was_found) {
  halay_checkpoints *to = self->checkpoints;
  const halay_context *context = to->optimizer->context;
  bool is_resume = !path && !to->options.loads_only;
  TRY(checkpoints_finish(to));
  /* A job that only evaluates takes no step, so its logs are gathered here. */
  TRY(log_queue_gather(&to->optimizer->log_queue, context->comm));
  if (to->folder[0]) TRY(find(self, UINT64_MAX));
  const char *snapshot = choose_snapshot(self, path);
  if (snapshot) return load_snapshot(self, snapshot, was_found);
  if (path) {
    TRY(load_checkpoint(to, self->reader, path, false, &(bool){false}));
  } else if (self->newest[0]) {
    TRY(load_newest_intact(self, is_resume));
  } else {
    const char *loss = getenv(LOST_SNAPSHOT_ENV);
    if (loss && loss[0] && snapshots_are_automatic(to))
      return FAIL(HALAY_ERROR_FILE, "%.2000s, and there is no checkpoint on disk", loss);
    if (!was_found)
      return FAIL(HALAY_ERROR_FILE, "%.2000s has no checkpoint",
                  to->folder[0] ? to->folder : "the job");
    TRY(share_status(context->comm,
                     is_resume ? resume_check_step(to, to->optimizer->steps.taken) : HALAY_OK));
  }
  to->resumed_step = is_resume ? to->optimizer->steps.taken : -1;
  if (!path && !self->newest[0]) return HALAY_OK;
  folder_continue_run(to, path, self->newest);
  LOG_ONCE(context, HALAY_LOG_INFO, "loaded %.2000s", path ? path : self->path);
  if (was_found) *was_found = true;
  return HALAY_OK;
}

static void describe_path(const void *path, mismatch_details *out) {
  details_add(out, "%.1400s", path ? (const char *)path : "the newest checkpoint");
}

static halay_status check_call_and_load(halay_checkpoints *checkpoints,
                                        const halay_attachment_reader *reader, const char *call,
                                        const char *path, bool *was_found) {
  halay_optimizer *optimizer = checkpoints->optimizer;
  search *self = calloc(1, sizeof *self);
  if (self) *self = (search){checkpoints, .reader = reader};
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
                           check_call_and_load(checkpoints, NULL, __func__, path, was_found));
}

halay_status halay_checkpoints_load_attached(halay_checkpoints *checkpoints, const char *path,
                                             const halay_attachment_reader *reader,
                                             bool *was_found) {
  REQUIRE(checkpoints);
  if (was_found) *was_found = false;
  halay_attachment_reader given;
  TRY(sized_struct_read("halay_attachment_reader", reader, &given, sizeof given));
  REQUIRE(given.get_buffer);
  REQUIRE(given.check);
  RETURN_AS_EXCLUSIVE_CALL(checkpoints->optimizer->context,
                           check_call_and_load(checkpoints, &given, __func__, path, was_found));
}
