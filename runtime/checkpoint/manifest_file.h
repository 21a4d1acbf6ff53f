/* manifest.json as a file: its format version, its checksum, and its list of the other files.
 * `checkpoint` is always the path of one checkpoint's folder. */
#pragma once

#include "collectives/comm/communicator.h"
#include "core/json.h"

#define MANIFEST_FILE "manifest.json"

/* Every later release must open every earlier version. */
enum { FORMAT_VERSION = 1, MANIFEST_LAYOUT = JSON_INDENT(1) };

/* Fails if the JSON in a checkpoint's file would be too long to load. */
halay_status checkpoint_check_json_size(const char *file, size_t bytes);

/* Makes the file's text, with the format, the version and a checksum in front. The caller frees the
 * text, on failure too. */
halay_status manifest_to_text(json_t *manifest, char **result);
/* Checks the format, the version and the checksum. The caller frees `manifest`, on failure too. */
halay_status manifest_read(const char *checkpoint, json_t **manifest);
/* Other tools write files of the same name, so this looks at the "format" field. */
bool manifest_exists(const char *checkpoint);

typedef struct listed_file {
  const char *content; /* as in file_image */
  uint64_t bytes, checksum;
} listed_file;

halay_status manifest_list_file(json_t *files, const char *name, listed_file file);
typedef halay_status file_visitor(void *user, const char *path, listed_file listed);
halay_status manifest_for_each_file(json_t *manifest, const char *checkpoint, file_visitor *visit,
                                    void *user);
/* Reads the manifest, and checks the sizes and checksums of this rank's share of the files. Unless
 * `only` is NULL, files with other content are skipped. `is_damaged` tells a damaged checkpoint
 * from one that this rank merely cannot read. */
halay_status manifest_verify(const char *checkpoint, const comm_topology *topology,
                             const char *only, json_t **manifest, bool *is_damaged);
