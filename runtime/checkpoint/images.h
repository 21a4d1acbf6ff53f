/* This rank's files of one checkpoint, as bytes in host memory. Each rank saves the optimizer state
 * that it owns, and a share of the weights. Weights stay whole tensors, so other tools can read
 * them. */
#pragma once

#include "core/containers/buffer.h"
#include "runtime/checkpoint/checkpoints.h"

typedef struct file_image {
  char name[64];
  const char *content; /* "weights", "state", "attachments", "blobs" or "index" */
  void *data;
  size_t bytes, capacity;
} file_image;

typedef struct attachment_list {
  const halay_attachment *items;
  size_t count;
} attachment_list;

typedef struct file_images {
  file_image files[5];
  size_t count;
  bool is_dry_run; /* A dry run copies nothing, and only checks the names and the headers' sizes. */
  buffer floats;   /* where the files hold tensors of floats to check */
  buffer names;    /* of those tensors, end to end */
} file_images;

/* Local. `result` starts as zeros, or as earlier images whose memory it reuses, and the caller
 * calls images_free on failure too. If `attached` is NULL, the files have the optimizer's own
 * weights and variables. */
halay_status images_take(const halay_checkpoints *from, const attachment_list *attached,
                         file_images *result);
/* Fails if a tensor holds a NaN or an infinity that it may not hold. */
halay_status images_check_values(const file_images *self);
void images_free(file_images *self);
