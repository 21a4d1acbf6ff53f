/* halay_checkpoints_open. */
#include "core/containers/hash.h"
#include "core/os/files.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/save.h"
#include "runtime/checkpoint/snapshots/due.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEFAULT_KEEP = 3 };

/* The path is made absolute, so a program that changes directory still saves to the same place. */
static halay_status read_folder(const char *folder, char absolute[PATH_MAX]) {
  char here[PATH_MAX] = "";
  if (!folder[0])
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_checkpoints_open: the folder has no name");
  if (folder[0] != '/' && !getcwd(here, sizeof here)) return CANNOT("find", folder);
  return path_join(here, folder + (folder[0] == '/'), absolute);
}

/* The other ranks leave the folder alone until rank 0 has made it, since an NFS client would
 * remember for a minute that it was missing. */
static halay_status make_folder(const halay_checkpoints *self) {
  if (manifest_exists(self->folder))
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s is one checkpoint, not a folder of them; give its parent, and move any "
                "newer ones away",
                self->folder);
  const list *others = &self->optimizer->context->optimizers;
  for (size_t i = 0; i < others->count; i++) {
    const halay_checkpoints *other = ((halay_optimizer *)others->items[i])->checkpoints;
    if (other && !other->options.loads_only && !self->options.loads_only &&
        paths_are_same(other->folder, self->folder))
      return FAIL(HALAY_ERROR_ARGUMENT,
                  "another optimizer saves to %.2000s; give each its own folder", self->folder);
  }
  return folder_make(self->folder);
}

static halay_status read_options(const halay_checkpoints_options *given,
                                 halay_checkpoints_options *options) {
  TRY(sized_struct_read("halay_checkpoints_options", given, options, sizeof *options));
  if (options->keep < 0 || options->every_steps < 0 || !(options->every_seconds >= 0) ||
      options->snapshot_every_steps < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_checkpoints_options.%s is negative",
                options->keep < 0                   ? "keep"
                : options->every_steps < 0          ? "every_steps"
                : options->snapshot_every_steps < 0 ? "snapshot_every_steps"
                                                    : "every_seconds");
  if (options->keep == 0) options->keep = DEFAULT_KEEP;
  return HALAY_OK;
}

static halay_status prepare(halay_checkpoints *self, halay_optimizer *optimizer, const char *folder,
                            const halay_checkpoints_options *options) {
  if (!self) return OUT_OF_MEMORY("checkpoints");
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  *self = (halay_checkpoints){.optimizer = optimizer,
                              .next_unique_id = hash_bytes(&now, sizeof now, (uint64_t)getpid()),
                              .run.lock = -1,
                              .settings = json_object(),
                              .allowed_changes = json_object(),
                              .restored_names = json_object(),
                              .resumed_step = -1,
                              .latest_step = -1,
                              .latest_time = now_seconds()};
  if (!self->settings || !self->allowed_changes || !self->restored_names)
    return OUT_OF_MEMORY("checkpoints");
  if (optimizer->checkpoints)
    return FAIL(HALAY_ERROR_ORDER, "this optimizer already saves to %.2000s",
                optimizer->checkpoints->folder);
  TRY(read_options(options, &self->options));
  if (self->options.snapshot_every_steps > 0) TRY(snapshots_check_no_others(self));
  self->snapshots.must_report_resume = snapshots_are_automatic(self);
  self->options.loads_only |= !folder;
  if (!folder) return HALAY_OK;
  TRY(read_folder(folder, self->folder));
  TRY(save_check_model_fits(self));
  return optimizer->context->topology->rank == 0 ? make_folder(self) : HALAY_OK;
}

static void describe_options(const void *argument, mismatch_details *out) {
  const halay_checkpoints_options *options = &((const halay_checkpoints *)argument)->options;
  details_add(out, "every_steps = %" PRId64, options->every_steps);
  details_add(out, "every_seconds = %g", options->every_seconds);
  details_add(out, "snapshot_every_steps = %" PRId64, options->snapshot_every_steps);
  details_add(out, "loads_only = %d", options->loads_only);
}

static halay_status open_folder(halay_optimizer *optimizer, const char *folder,
                                const halay_checkpoints_options *options,
                                halay_checkpoints **checkpoints) {
  halay_checkpoints *made = malloc(sizeof *made);
  halay_status status = prepare(made, optimizer, folder, options);
  status = optimizer_check_call(optimizer, (call_check){.call = "halay_checkpoints_open",
                                                        .status = status,
                                                        .describe = describe_options,
                                                        .argument = made});
  if (status == HALAY_OK)
    status = comm_broadcast(optimizer->context->comm, &made->next_unique_id,
                            sizeof made->next_unique_id, 0);
  if (status != HALAY_OK) {
    checkpoints_destroy(made);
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
