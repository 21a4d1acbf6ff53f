/* The inside of a folder of checkpoints. */
#ifndef HALAY_RUNTIME_CHECKPOINT_CHECKPOINTS_H
#define HALAY_RUNTIME_CHECKPOINT_CHECKPOINTS_H

#include "core/json_file.h"
#include "runtime/optimizer.h"

#include <limits.h>

/* Something of the program's, such as a sampler, whose state goes into the manifest. It lies inside
 * that thing. Either side may end first. */
typedef struct checkpoint_part {
  void *self;
  json_t *(*save)(const void *self); /* NULL if memory is short */
  /* Optional. What differs between ranks; it comes back as the list "by_rank" in the rest. */
  json_t *(*save_own)(const void *self);
  /* Called twice: to check, and once nothing can fail any more, to apply. */
  halay_status (*restore)(void *self, json_t *saved, bool applies);
  halay_optimizer *tracker; /* may be NULL */
  char *name;
} checkpoint_part;

typedef struct blob {
  char *name;
  size_t bytes;
  _Alignas(max_align_t) char data[];
} blob;

struct halay_checkpoints {
  halay_optimizer *optimizer;
  char folder[PATH_MAX];
  halay_checkpoints_options options;
  uint64_t next_draft; /* random, so that no earlier job's ranks can still be writing there */
  list blobs;
  int lock; /* on rank 0, from the first save; or -1 */
  bool is_loaded, has_saved, has_news;
  json_t *loaded_parts;  /* until the next step, for those that are tracked only after the load */
  int64_t latest_step;   /* the steps_taken of the latest save or load, or -1 */
  uint64_t last_foreign; /* checkpoints up to this number are another run's, and stay */
  struct writer *writer; /* of the save under way, if any */
};

/* In parts.c. A part that the checkpoint just loaded has is restored at once. */
halay_status checkpoints_track(halay_optimizer *optimizer, const char *prefix, const char *name,
                               checkpoint_part methods, checkpoint_part *part);
bool checkpoints_tracks(const halay_optimizer *optimizer, const char *name);
void checkpoints_untrack(checkpoint_part *part);

/* Leaves the data for the caller to fill. */
halay_status blob_create(const char *name, size_t bytes, blob **result);
/* Replaces any of that name. The list has room. */
void blobs_put(list *blobs, blob *made);

/* In save.c, and collective. The first ignores NULL, and ends the save under way. The second takes
 * a turn, and saves unless nothing has changed on any rank. */
halay_status checkpoints_finish(halay_checkpoints *self);
halay_status checkpoints_save_news(halay_checkpoints *self);

/* Before a step. Warns of saved parts that nothing has taken up. NULL is ignored. */
void checkpoints_end_loading(halay_checkpoints *self);
/* With the parts' ties to it. */
void checkpoints_free(halay_optimizer *optimizer);

/* Fails unless the optimizer is committed and between batches; waits for its latest decision. */
halay_status checkpoints_check_moment(halay_optimizer *optimizer, const char *call);

#endif
