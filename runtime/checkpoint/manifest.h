/* manifest.json: all of a checkpoint that is not a tensor, and the list of its files. */
#ifndef HALAY_RUNTIME_CHECKPOINT_MANIFEST_H
#define HALAY_RUNTIME_CHECKPOINT_MANIFEST_H

#include "runtime/checkpoint/checkpoints.h"

/* Every later release must open every earlier version. */
enum { FORMAT_VERSION = 1 };

/* ---- In manifest_file.c. */

/* Adds the checksum. */
halay_status manifest_write(json_t *manifest, const char *checkpoint);
/* Checks the format, the version and the checksum. `manifest` may be set on failure too. */
halay_status manifest_read(const char *path, json_t **manifest);

typedef struct listed_file {
  const char *holds;
  uint64_t bytes, checksum;
} listed_file;

halay_status manifest_list_file(json_t *files, const char *name, listed_file file);
halay_status manifest_read_file(const char *name, json_t *entry, listed_file *file);

/* ---- In manifest.c. */

halay_status manifest_describe(const halay_checkpoints *from, json_t **manifest);
/* As checkpoint_part.restore. */
halay_status manifest_restore(halay_checkpoints *to, json_t *manifest, bool applies);

#endif
