/* Opening a folder of checkpoints, and what the program adds to them. */
#include "runtime/checkpoint/checkpoints.h"

#include "core/containers/hash.h"
#include "core/os/files.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/run.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/snapshot.h"
#include "runtime/memory.h"
#include "runtime/step/clip_result.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { DEFAULT_KEEP = 3 };

/* A program that changes directory later still saves to the same place. */
static halay_status read_folder(const char *folder, char absolute[PATH_MAX]) {
  char here[PATH_MAX] = "";
  if (!folder || !folder[0])
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_checkpoints_open: the folder has no name");
  if (folder[0] != '/' && !getcwd(here, sizeof here)) return CANNOT("find", folder);
  return path_join(here, folder + (folder[0] == '/'), absolute);
}

/* The other ranks leave the folder alone until rank 0 has made it, since an NFS client would
 * remember for a minute that it was missing. */
static halay_status make_folder(const halay_checkpoints *self) {
  char manifest[PATH_MAX];
  TRY(path_join(self->folder, MANIFEST_FILE, manifest));
  if (manifest_exists(manifest))
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s is one checkpoint, not a folder of them; give its parent, and move any "
                "newer ones away",
                self->folder);
  const list *others = &self->optimizer->context->optimizers;
  for (size_t i = 0; i < others->count; i++) {
    const halay_checkpoints *other = ((halay_optimizer *)others->items[i])->checkpoints;
    if (other && paths_are_same(other->folder, self->folder))
      return FAIL(HALAY_ERROR_ARGUMENT,
                  "another optimizer saves to %.2000s; give each its own folder", self->folder);
  }
  return folder_make(self->folder);
}

static halay_status read_options(const halay_checkpoints_options *given,
                                 halay_checkpoints_options *options) {
  TRY(sized_struct_read("halay_checkpoints_options", given, options, sizeof *options));
  if (options->keep < 0 || options->every_steps < 0 || !(options->every_seconds >= 0))
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_checkpoints_options.%s is negative",
                options->keep < 0          ? "keep"
                : options->every_steps < 0 ? "every_steps"
                                           : "every_seconds");
  if (options->keep == 0) options->keep = DEFAULT_KEEP;
  return HALAY_OK;
}

/* A model that no checkpoint can hold is refused now, and not hours later at the first save. */
static halay_status check_model_fits(const halay_checkpoints *self) {
  if (self->options.loads_only || !is_all_committed(self->optimizer)) return HALAY_OK;
  TRY(snapshot_check(self));
  return manifest_check_size(self->optimizer);
}

static halay_status prepare(halay_checkpoints *self, const char *folder,
                            const halay_checkpoints_options *options) {
  if (!self || !self->settings || !self->allowed_changes || !self->restored_names)
    return OUT_OF_MEMORY("checkpoints");
  if (self->optimizer->checkpoints)
    return FAIL(HALAY_ERROR_ORDER, "this optimizer already saves to %.2000s",
                self->optimizer->checkpoints->folder);
  TRY(read_options(options, &self->options));
  TRY(read_folder(folder, self->folder));
  TRY(check_model_fits(self));
  return self->optimizer->context->topology->rank == 0 ? make_folder(self) : HALAY_OK;
}

static void describe_options(const void *argument, mismatch_details *out) {
  const halay_checkpoints_options *options = &((const halay_checkpoints *)argument)->options;
  details_add(out, "every_steps = %" PRId64, options->every_steps);
  details_add(out, "every_seconds = %g", options->every_seconds);
  details_add(out, "loads_only = %d", options->loads_only);
}

static halay_checkpoints *create(halay_optimizer *optimizer) {
  halay_checkpoints *made = malloc(sizeof *made);
  if (!made) return NULL;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  *made = (halay_checkpoints){.optimizer = optimizer,
                              .next_unique_id = hash_bytes(&now, sizeof now, (uint64_t)getpid()),
                              .run.lock = -1,
                              .settings = json_object(),
                              .allowed_changes = json_object(),
                              .restored_names = json_object(),
                              .resumed_step = -1,
                              .latest_step = -1,
                              .latest_time = now_seconds()};
  return made;
}

static void destroy(halay_checkpoints *self) {
  if (!self) return;
  checkpoints_unlock(self);
  blobs_free(&self->blobs);
  json_decref(self->settings);
  json_decref(self->allowed_changes);
  json_decref(self->restored_names);
  json_decref(self->loaded);
  comm_free_buffer(self->optimizer->context->comm, self);
}

static halay_status open_folder(halay_optimizer *optimizer, const char *folder,
                                const halay_checkpoints_options *options,
                                halay_checkpoints **checkpoints) {
  halay_checkpoints *made = create(optimizer);
  halay_status status =
      optimizer_check_call(optimizer, (call_check){.call = "halay_checkpoints_open",
                                                   .status = prepare(made, folder, options),
                                                   .describe = describe_options,
                                                   .argument = made});
  if (status == HALAY_OK)
    status = comm_broadcast(optimizer->context->comm, &made->next_unique_id,
                            sizeof made->next_unique_id, 0);
  if (status != HALAY_OK) {
    destroy(made);
    return status;
  }
  if (made->options.stops_on_signal) stop_listen_for_signal(&optimizer->stop);
  *checkpoints = optimizer->checkpoints = made;
  return HALAY_OK;
}

halay_status halay_checkpoints_open(halay_optimizer *optimizer, const char *folder,
                                    const halay_checkpoints_options *options,
                                    halay_checkpoints **checkpoints) {
  REQUIRE(checkpoints);
  *checkpoints = NULL;
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context,
                           open_folder(optimizer, folder, options, checkpoints));
}

void checkpoints_free(halay_optimizer *optimizer) {
  while (optimizer->tracked_states.count > 0)
    checkpoints_untrack(optimizer->tracked_states.items[0]);
  list_clear(&optimizer->tracked_states, NULL);
  destroy(optimizer->checkpoints);
}

void checkpoints_abandon(halay_optimizer *optimizer) {
  if (optimizer->checkpoints) checkpoints_unlock(optimizer->checkpoints);
}

static halay_status check_locally(const halay_checkpoints *self) {
  TRY(resume_check_setup(self));
  return check_model_fits(self);
}

halay_status checkpoints_prepare_to_save(halay_checkpoints *self) {
  const halay_optimizer *optimizer = self->optimizer;
  if (self->loaded || self->checked_tensors != optimizer->model.params.count)
    TRY(share_status(optimizer->context->comm, check_locally(self)));
  if (!self->run.is_claimed && !self->options.loads_only) TRY(folder_claim(self));
  json_decref(self->loaded);
  self->loaded = NULL;
  self->resumed_step = -1;
  self->checked_tensors = optimizer->model.params.count;
  return HALAY_OK;
}

halay_status checkpoints_check_between_batches(halay_optimizer *optimizer, const char *call) {
  TRY(optimizer_check_ready(optimizer, call));
  TRY(batch_check_empty(&optimizer->batch, call));
  TRY(clip_result_await(optimizer));
  return memory_await_weights(optimizer);
}

/* ---- Blobs. */

halay_status halay_checkpoints_set_blob(halay_checkpoints *checkpoints, const char *name,
                                        const void *data, size_t bytes) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  if (bytes > 0) REQUIRE(data);
  blob *made = NULL;
  TRY(safetensors_check_name(name));
  TRY(blobs_stage(&checkpoints->blobs, name, bytes, &made));
  if (bytes > 0) memcpy(made->staged.data, data, bytes);
  blob_settle(made, true);
  checkpoints->has_unsaved_changes = true;
  return HALAY_OK;
}

halay_status halay_checkpoints_get_blob(const halay_checkpoints *checkpoints, const char *name,
                                        const void **data, size_t *bytes) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  REQUIRE(data);
  REQUIRE(bytes);
  const blob *found = blobs_find(&checkpoints->blobs, name);
  *data = found ? found->value.data : NULL;
  *bytes = found ? found->value.bytes : 0;
  return HALAY_OK;
}
