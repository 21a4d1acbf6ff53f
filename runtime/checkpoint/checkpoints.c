/* Opening a folder of checkpoints, and what the program adds to them. */
#include "runtime/checkpoint/checkpoints.h"

#include "core/files.h"
#include "core/hash.h"
#include "core/sized_struct.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/decision.h"
#include "runtime/gpu/schedule.h"
#include "runtime/gradients.h"
#include "runtime/stop_signal.h"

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

static halay_status prepare(halay_checkpoints *self, const char *folder,
                            const halay_checkpoints_options *options) {
  if (!self) return OUT_OF_MEMORY("checkpoints");
  if (self->optimizer->checkpoints)
    return FAIL(HALAY_ERROR_ORDER, "this optimizer already saves to %.2000s",
                self->optimizer->checkpoints->folder);
  TRY(sized_struct_read("halay_checkpoints_options", options, &self->options,
                        sizeof self->options));
  if (self->options.keep < 0 || self->options.every_steps < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_checkpoints_options.%s is negative",
                self->options.keep < 0 ? "keep" : "every_steps");
  if (self->options.keep == 0) self->options.keep = DEFAULT_KEEP;
  TRY(read_folder(folder, self->folder));
  char manifest[PATH_MAX];
  TRY(path_join(self->folder, MANIFEST_FILE, manifest));
  if (manifest_is_there(manifest))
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
  return HALAY_OK;
}

static void describe_options(const void *argument, facts *out) {
  facts_add(out, "every_steps = %" PRId64,
            ((const halay_checkpoints *)argument)->options.every_steps);
}

/* Rank 0 leaves a mark, and the others look for it. That finds trouble now, not at the first save.
 */
static halay_status try_out_folder(halay_checkpoints *self) {
  const halay_context *context = self->optimizer->context;
  bool is_root = context->layout->rank == 0;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  self->next_draft = hash_bytes(&now, sizeof now, (uint64_t)getpid());
  TRY(set_broadcast(context->set, &self->next_draft, sizeof self->next_draft, 0));
  char mark[PATH_MAX];
  halay_status status = draft_path(self->folder, self->next_draft++, mark);
  if (status == HALAY_OK && is_root) status = folder_make(mark);
  char parent[PATH_MAX];
  /* The folder itself may be new. */
  if (is_root && status == HALAY_OK && path_join(self->folder, "..", parent) == HALAY_OK)
    folder_sync(parent);
  TRY(agree_on_outcome(context->set, status));
  if (!path_is_folder(mark))
    status = FAIL(HALAY_ERROR_FILE,
                  "%.2000s is not the folder that rank 0 sees; checkpoints need a file system that "
                  "all ranks share",
                  self->folder);
  status = agree_on_outcome(context->set, status);
  if (is_root) folder_remove(mark);
  return status;
}

static halay_status open_folder(halay_optimizer *optimizer, const char *folder,
                                const halay_checkpoints_options *options,
                                halay_checkpoints **checkpoints) {
  halay_checkpoints *made = malloc(sizeof *made);
  if (made) *made = (halay_checkpoints){.optimizer = optimizer, .lock = -1, .latest_step = -1};
  halay_status status = prepare(made, folder, options);
  status = optimizer_agree(optimizer, (proposal){.call = "halay_checkpoints_open",
                                                 .status = status,
                                                 .describe = describe_options,
                                                 .argument = made});
  if (status == HALAY_OK) status = try_out_folder(made);
  if (status != HALAY_OK) {
    set_free(optimizer->context->set, made);
    return status;
  }
  optimizer->stops_on_signal = made->options.stops_on_signal;
  if (optimizer->stops_on_signal) {
    stop_signal_has_come(&optimizer->signals_seen);
    stop_signal_listen();
  }
  *checkpoints = optimizer->checkpoints = made;
  return HALAY_OK;
}

halay_status halay_checkpoints_open(halay_optimizer *optimizer, const char *folder,
                                    const halay_checkpoints_options *options,
                                    halay_checkpoints **checkpoints) {
  REQUIRE(checkpoints);
  *checkpoints = NULL;
  REQUIRE(optimizer);
  RETURN_IN_TURN(optimizer->context, open_folder(optimizer, folder, options, checkpoints));
}

void checkpoints_free(halay_optimizer *optimizer) {
  while (optimizer->checkpoint_parts.count > 0)
    checkpoints_untrack(optimizer->checkpoint_parts.items[0]);
  list_clear(&optimizer->checkpoint_parts, NULL);
  halay_checkpoints *self = optimizer->checkpoints;
  if (!self) return;
  if (self->lock >= 0) close(self->lock);
  list_clear(&self->blobs, free);
  json_decref(self->loaded_parts);
  free(self);
}

halay_status checkpoints_check_moment(halay_optimizer *optimizer, const char *call) {
  TRY(optimizer_check_ready(optimizer, call));
  TRY(gradients_check_none_waiting(optimizer, call));
  TRY(decision_await(optimizer));
  return schedule_await_all(optimizer);
}

/* ---- Blobs. */

static size_t find_blob(const list *blobs, const char *name) {
  size_t index = 0;
  while (index < blobs->count && strcmp(((const blob *)blobs->items[index])->name, name) != 0)
    index++;
  return index;
}

halay_status blob_create(const char *name, size_t bytes, blob **result) {
  size_t name_bytes = strlen(name) + 1;
  blob *made = *result = bytes < SIZE_MAX / 2 ? malloc(sizeof *made + bytes + name_bytes) : NULL;
  if (!made) return OUT_OF_MEMORY("a blob");
  made->name = memcpy(made->data + bytes, name, name_bytes);
  made->bytes = bytes;
  return HALAY_OK;
}

void blobs_put(list *blobs, blob *made) {
  size_t index = find_blob(blobs, made->name);
  if (index < blobs->count)
    free(blobs->items[index]);
  else
    blobs->count++;
  blobs->items[index] = made;
}

halay_status halay_checkpoints_set_blob(halay_checkpoints *checkpoints, const char *name,
                                        const void *data, size_t bytes) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  if (bytes > 0) REQUIRE(data);
  blob *made = NULL;
  TRY(safetensors_check_name(name));
  TRY(list_reserve(&checkpoints->blobs));
  TRY(blob_create(name, bytes, &made));
  if (bytes > 0) memcpy(made->data, data, bytes);
  blobs_put(&checkpoints->blobs, made);
  checkpoints->has_news = true;
  return HALAY_OK;
}

halay_status halay_checkpoints_get_blob(const halay_checkpoints *checkpoints, const char *name,
                                        const void **data, size_t *bytes) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  REQUIRE(data);
  REQUIRE(bytes);
  size_t index = find_blob(&checkpoints->blobs, name);
  const blob *found = index < checkpoints->blobs.count ? checkpoints->blobs.items[index] : NULL;
  *data = found ? found->data : NULL;
  *bytes = found ? found->bytes : 0;
  return HALAY_OK;
}
