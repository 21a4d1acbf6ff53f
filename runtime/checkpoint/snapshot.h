/* This rank's files of one checkpoint, as bytes in host memory. Each rank has the state that it
 * owns, and a share of the weights as whole tensors, so that other tools can read those. */
#ifndef HALAY_RUNTIME_CHECKPOINT_SNAPSHOT_H
#define HALAY_RUNTIME_CHECKPOINT_SNAPSHOT_H

#include "core/containers/buffer.h"
#include "runtime/checkpoint/checkpoints.h"

typedef struct file_image {
  char name[64];
  const char *content; /* "weights", "state", "blobs" or "index" */
  void *data;
  size_t bytes;
} file_image;

typedef struct snapshot {
  file_image files[4];
  size_t count;
  bool is_dry_run; /* the files get no memory */
  buffer floats;   /* where the files hold tensors of 16-bit or 32-bit floats */
} snapshot;

/* Local. `result` starts as zeros, and is for snapshot_free on failure too. */
halay_status snapshot_take(const halay_checkpoints *from, snapshot *result);
/* Local. Fails where snapshot_take would for a name or for the number of names; copies nothing. */
halay_status snapshot_check(const halay_checkpoints *from);
/* Fails if a tensor holds NaN, or if one that steps have updated holds an infinity. */
halay_status snapshot_check_values(const snapshot *self);
void snapshot_free(snapshot *self);

#endif
