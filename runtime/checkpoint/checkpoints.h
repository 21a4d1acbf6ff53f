/* The state behind halay_checkpoints, and what the program adds to a checkpoint: settings, tracked
 * state and blobs. open.c, save.c and load.c have the collective calls. */
#pragma once

#include "core/json.h"
#include "runtime/checkpoint/blobs.h"
#include "runtime/optimizer.h"

#include <limits.h>

/* Ties an object of the program's, such as a sampler, to the manifest, much as state_dict() and
 * load_state_dict() do in PyTorch. The object embeds this struct. Either the object or the
 * optimizer may be destroyed first. */
typedef struct tracked_state {
  void *self;
  json_t *(*save)(const void *self); /* Returns NULL if memory runs out. */
  /* Optional. Saves what differs between ranks, which `restore` gets as the list "by_rank". */
  json_t *(*save_per_rank)(const void *self);
  /* A load calls this twice: first to check, then with `applies` once nothing else can fail. */
  halay_status (*restore)(void *self, json_t *saved, bool applies);
  halay_optimizer *tracked_by; /* NULL while no optimizer tracks the object */
  char *name;
} tracked_state;

struct halay_checkpoints {
  halay_optimizer *optimizer;
  char folder[PATH_MAX]; /* empty if there is none; options.loads_only is then set */
  halay_checkpoints_options options;
  uint64_t next_unique_id; /* starts at a random value that all ranks share */
  blob *blobs;
  struct async_save *pending_save; /* NULL unless a save is in flight */
  /* The number of tensors when this rank last found that the model fits a checkpoint, and when all
   * ranks last agreed on that. */
  size_t fitting_tensors, agreed_tensors;

  /* The training run that owns the folder; see folder.h. Only rank 0 uses the last three fields. */
  struct {
    bool is_claimed;
    int lock;    /* the locked file, or -1 */
    uint64_t id; /* written into each manifest that the run saves */
    _Atomic uint64_t
        next_number; /* A checkpoint with this number or a greater one is another job's. */
  } run;

  /* What a resumed job must match; see resume_checks.h. */
  json_t *settings, *allowed_changes, *restored_names; /* JSON objects, keyed by name */
  json_t *loaded;       /* the manifest, kept from a load until the first step or save */
  int64_t resumed_step; /* -1, except from a load of the newest until the first step or save */

  /* When to save; see save.h. */
  bool has_unsaved_changes, has_checkpoint, has_callback;
  int64_t latest_step; /* the steps taken at the latest save or load, or -1 */
  double latest_time;  /* the time of that save or load, or else of the open */
  int64_t due_step;    /* the step after which a timed save is due, or 0 */

  struct {
    struct async_save *pending; /* NULL unless a snapshot is in flight */
    int64_t latest_step;        /* the steps taken at the latest snapshot or load */
    bool is_restart_agreed;     /* halayrun restarts the ranks after the next snapshot */
    bool must_report_resume;    /* the next step must tell halayrun that training has resumed */
  } snapshots;
};

/* Lets the next job save in the folder. NULL is ignored. */
void checkpoints_unlock(halay_checkpoints *self);
void checkpoints_destroy(halay_checkpoints *self);
/* Destroys the optimizer's checkpoints, if it has any, and untracks all its tracked state. */
void checkpoints_free(halay_optimizer *optimizer);

/* Fails unless the optimizer is committed and between batches. Waits for the latest step's clip
 * result and weights. */
halay_status checkpoints_check_between_batches(halay_optimizer *optimizer, const char *call);
bool checkpoints_is_change_allowed(const halay_checkpoints *self, const char *name);

/* If the checkpoint that was just loaded has state of this name, the object is restored at once. */
halay_status checkpoints_track(halay_optimizer *optimizer, const char *prefix, const char *name,
                               tracked_state methods, tracked_state *tracked);
bool checkpoints_tracks(const halay_optimizer *optimizer, const char *name);
void checkpoints_untrack(tracked_state *tracked);
/* Calls tracked->restore, but skips saved state that does not fit if the program allows that
 * change. */
halay_status checkpoints_restore_state(const halay_checkpoints *self, const tracked_state *tracked,
                                       json_t *saved, bool applies);
