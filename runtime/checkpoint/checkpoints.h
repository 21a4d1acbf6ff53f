/* The inside of a folder of checkpoints. */
#ifndef HALAY_RUNTIME_CHECKPOINT_CHECKPOINTS_H
#define HALAY_RUNTIME_CHECKPOINT_CHECKPOINTS_H

#include "core/json.h"
#include "runtime/checkpoint/blobs.h"
#include "runtime/optimizer.h"

#include <limits.h>

/* Something of the program's, such as a sampler, whose state goes into the manifest. It lies inside
 * that thing. Either side may end first. */
typedef struct tracked_state {
  void *self;
  json_t *(*save)(const void *self); /* NULL if memory is short */
  /* Optional. What differs between ranks; it comes back as the list "by_rank" in the rest. */
  json_t *(*save_per_rank)(const void *self);
  /* Called twice: to check, and once nothing can fail any more, to apply. */
  halay_status (*restore)(void *self, json_t *saved, bool applies);
  halay_optimizer *tracked_by; /* may be NULL */
  char *name;
} tracked_state;

struct halay_checkpoints {
  halay_optimizer *optimizer;
  char folder[PATH_MAX];
  halay_checkpoints_options options;
  uint64_t next_unique_id; /* for drafts and runs; random at first, and the same on all ranks */
  blob_store blobs;
  struct async_save *pending_save; /* of the save under way, if any */

  /* The run that owns the folder; see run.h. */
  struct {
    bool is_claimed;
    /* Only rank 0 uses the rest. */
    int lock;             /* the locked file, or -1 */
    uint64_t id;          /* in the manifest of each checkpoint that the run saves */
    uint64_t next_number; /* a checkpoint with this number or more is another job's */
  } run;

  /* What a resume must match; see changes.h. The first three are JSON objects, by name. */
  json_t *settings, *allowed_changes, *restored_names;
  json_t *loaded;         /* the manifest, from a load until the first step or save */
  int64_t resumed_step;   /* -1, except between a load of the newest and a step or save */
  size_t checked_tensors; /* this many are known to fit into a checkpoint */

  /* When to save; see interval.h. */
  bool has_unsaved_changes, has_checkpoint, has_callback;
  int64_t latest_step; /* the steps_taken of the latest save or load, or -1 */
  double latest_time;  /* of that, or of the opening */
  int64_t due_step;    /* when a save by the clock is due, or 0 */
};

/* In parts.c. A part that the checkpoint just loaded has is restored at once. */
halay_status checkpoints_track(halay_optimizer *optimizer, const char *prefix, const char *name,
                               tracked_state methods, tracked_state *tracked);
bool checkpoints_tracks(const halay_optimizer *optimizer, const char *name);
void checkpoints_untrack(tracked_state *tracked);
/* As checkpoint_part.restore, but passes over a state that does not fit if its change is allowed.
 */
halay_status checkpoints_restore_state(const halay_checkpoints *self, const tracked_state *tracked,
                                       json_t *saved, bool applies);
/* The names of the tracked parts, as an object's keys. NULL if memory is short. */
json_t *checkpoints_tracked_names(const halay_optimizer *optimizer);

/* ---- In save.c. All three are collective. */

/* Ends the save under way, if there is one. NULL is ignored. */
halay_status checkpoints_finish(halay_checkpoints *self);
/* A step calls this once the ranks have agreed to take it. NULL is ignored. */
halay_status checkpoints_begin_step(halay_checkpoints *self);
/* Takes a turn, and saves unless nothing has changed on any rank. */
halay_status checkpoints_save_if_changed(halay_checkpoints *self);

/* ---- In checkpoints.c. */

/* Collective, before each step and save. The first after an opening, a load or a commit finds
 * whatever would make the run wrong or its saves fail, and claims the folder. */
halay_status checkpoints_prepare_to_save(halay_checkpoints *self);
/* Local, for a context that has broken. Lets the next job have the folder. */
void checkpoints_abandon(halay_optimizer *optimizer);
/* With the parts' ties to it. */
void checkpoints_free(halay_optimizer *optimizer);

/* Fails if the JSON in a file of a checkpoint would be too long to load. */
static inline halay_status checkpoints_check_json_size(const char *file, size_t bytes) {
  if (bytes <= (size_t)MAX_JSON_MIB << 20) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "a checkpoint's %s would list %zu MiB of names, but may list %d; use fewer or "
              "shorter names",
              file, (bytes >> 20) + 1, MAX_JSON_MIB);
}

/* Fails unless the optimizer is committed and between batches; waits for its latest decision. */
halay_status checkpoints_check_between_batches(halay_optimizer *optimizer, const char *call);

#endif
