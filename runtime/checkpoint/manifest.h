/* manifest.json: all of a checkpoint that is not a tensor, and the list of its files. */
#ifndef HALAY_RUNTIME_CHECKPOINT_MANIFEST_H
#define HALAY_RUNTIME_CHECKPOINT_MANIFEST_H

#include "runtime/checkpoint/checkpoints.h"

/* Every later release must open every earlier version. */
enum { FORMAT_VERSION = 1, MANIFEST_LAYOUT = JSON_INDENT(1) };

/* ---- In manifest_file.c. */

/* Adds the checksum. */
halay_status manifest_write(json_t *manifest, const char *checkpoint);
/* Checks the format, the version and the checksum. `manifest` may be set on failure too. */
halay_status manifest_read(const char *path, json_t **manifest);

/* Whether the file says that it is one. */
bool manifest_exists(const char *path);

typedef struct listed_file {
  const char *content;
  uint64_t bytes, checksum;
} listed_file;

halay_status manifest_list_file(json_t *files, const char *name, listed_file file);
typedef halay_status file_visitor(void *user, const char *path, listed_file listed);
halay_status manifest_for_each_file(json_t *manifest, const char *checkpoint, file_visitor *use,
                                    void *user);
/* Checks this rank's share of the files' sizes and checksums; of those that hold `only`, unless
 * NULL. */
halay_status manifest_verify_files(json_t *manifest, const char *checkpoint,
                                   const comm_topology *topology, const char *only);
/* Reads a checkpoint's manifest and checks this rank's share of its files. `is_damaged` tells a
 * checkpoint that is damaged from one that this rank merely cannot read. */
halay_status manifest_verify_checkpoint(const char *checkpoint, const comm_topology *topology,
                                        json_t **manifest, bool *is_damaged);

/* ---- In manifest.c. */

halay_status manifest_describe(const halay_checkpoints *from, json_t **manifest);
/* Fails if this model's manifest could grow too long to load. */
halay_status manifest_check_size(const halay_optimizer *optimizer);
/* Each rank begins a receipt, and lists its files in that. */
halay_status manifest_begin_fragment(const halay_checkpoints *from, json_t **fragment);
halay_status manifest_merge_fragment(json_t *manifest, json_t *fragment);
/* As checkpoint_part.restore. */
halay_status manifest_restore(halay_checkpoints *to, json_t *manifest, bool applies);

#endif
