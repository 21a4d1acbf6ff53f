#include "runtime/checkpoint/manifest_file.h"

#include "core/containers/hash.h"
#include "core/os/files.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define FORMAT_NAME "halay-checkpoint"

enum { CHECKSUM_DIGITS = 16 };

halay_status checkpoint_check_json_size(const char *file, size_t bytes) {
  if (bytes <= MAX_JSON_MIB * MIB) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "a checkpoint's %s would list %zu MiB of names, but may list %d; use fewer or "
              "shorter names",
              file, bytes / MIB + 1, MAX_JSON_MIB);
}

static const char *checksum_text(uint64_t checksum, char text[CHECKSUM_DIGITS + 1]) {
  snprintf(text, CHECKSUM_DIGITS + 1, "%016" PRIx64, checksum);
  return text;
}

/* Hashes the text after the checksum without its white space, so a change of line endings does not
 * count as damage. Overwrites `rest`. */
static uint64_t hash_rest(char *rest) {
  size_t kept = 0;
  for (const char *at = rest; *at; at++)
    if (!strchr(" \t\r\n", *at)) rest[kept++] = *at;
  return hash_bytes(rest, kept, 0);
}

halay_status manifest_to_text(json_t *manifest, char **result) {
  static const char blank[] = "0000000000000000";
  json_auto_t *whole = json_pack("{ss ss si ss}", "checksum", blank, "format", FORMAT_NAME,
                                 "version", FORMAT_VERSION, "written_by", "Halay " HALAY_VERSION);
  char *text = *result =
      json_object_update(whole, manifest) == 0 ? json_to_text(whole, MANIFEST_LAYOUT) : NULL;
  char *found = text ? strstr(text, blank) : NULL;
  char *rest = found ? strdup(found + CHECKSUM_DIGITS) : NULL;
  halay_status status = rest ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
  if (status == HALAY_OK) status = checkpoint_check_json_size(MANIFEST_FILE, strlen(text));
  if (status == HALAY_OK) {
    char digits[CHECKSUM_DIGITS + 1];
    memcpy(found, checksum_text(hash_rest(rest), digits), CHECKSUM_DIGITS);
  }
  free(rest);
  return status;
}

static halay_status check(const char *path, json_t *manifest, char *text) {
  const char *format = "";
  const char *checksum = "";
  json_int_t number = 0;
  halay_status status = json_take(manifest, "{ss sI}", "format", &format, "version", &number);
  if (status == HALAY_ERROR_RESOURCE) return status;
  if (status != HALAY_OK || strcmp(format, FORMAT_NAME) != 0)
    return FAIL(HALAY_ERROR_FILE, "%.2000s is not the manifest of a Halay checkpoint", path);
  if (number > FORMAT_VERSION)
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s has format %lld, which is newer than the %d that Halay %s reads", path,
                number, FORMAT_VERSION, HALAY_VERSION);
  TRY(prefix_error(path, json_take(manifest, "{ss}", "checksum", &checksum)));
  char *found = strlen(checksum) == CHECKSUM_DIGITS ? strstr(text, checksum) : NULL;
  char digits[CHECKSUM_DIGITS + 1];
  if (found && strcmp(checksum, checksum_text(hash_rest(found + CHECKSUM_DIGITS), digits)) == 0)
    return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE, "%.2000s is damaged: it fails its checksum", path);
}

halay_status manifest_read(const char *checkpoint, json_t **manifest) {
  char path[PATH_MAX];
  TRY(path_join(checkpoint, MANIFEST_FILE, path));
  char *text = NULL;
  TRY(json_file_read_text(path, MAX_JSON_MIB, &text));
  halay_status status = json_parse_object(path, text, strlen(text), manifest);
  if (status == HALAY_OK) status = check(path, *manifest, text);
  free(text);
  return status;
}

bool manifest_exists(const char *checkpoint) {
  char path[PATH_MAX];
  json_auto_t *manifest = NULL;
  if (path_join(checkpoint, MANIFEST_FILE, path) != HALAY_OK || !path_exists(path) ||
      json_file_read(path, &manifest) != HALAY_OK)
    return false;
  const char *format = json_string_value(json_object_get(manifest, "format"));
  return format && strcmp(format, FORMAT_NAME) == 0;
}

halay_status manifest_list_file(json_t *files, const char *name, listed_file file) {
  char digits[CHECKSUM_DIGITS + 1];
  json_t *entry = json_pack("{ss sI ss}", "holds", file.content, "bytes", (json_int_t)file.bytes,
                            "xxh3", checksum_text(file.checksum, digits));
  return json_object_set_new(files, name, entry) == 0 ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
}

static halay_status read_listing(const char *name, json_t *entry, listed_file *file) {
  json_int_t bytes = 0;
  const char *digits = "";
  if (strchr(name, '/'))
    return FAIL(HALAY_ERROR_FILE, "it lists '%.200s', which is outside the checkpoint", name);
  TRY(json_take(entry, "{ss sI ss}", "holds", &file->content, "bytes", &bytes, "xxh3", &digits));
  file->bytes = (uint64_t)bytes;
  file->checksum = strtoull(digits, NULL, CHECKSUM_DIGITS);
  return HALAY_OK;
}

halay_status manifest_for_each_file(json_t *manifest, const char *checkpoint, file_visitor *visit,
                                    void *user) {
  json_t *files = json_object_get(manifest, "files");
  FOR_EACH_KEY(name, files) {
    char path[PATH_MAX];
    listed_file listed = {0};
    TRY(prefix_error(checkpoint, read_listing(name, json_object_get(files, name), &listed)));
    TRY(path_join(checkpoint, name, path));
    TRY(visit(user, path, listed));
  }
  return HALAY_OK;
}

typedef struct verifier {
  const comm_topology *topology;
  const char *only;
  int files_seen;
  bool has_found_damage;
} verifier;

static bool is_missing(const char *path) { return !path_exists(path) && errno == ENOENT; }

static halay_status verify_file(void *user, const char *path, listed_file listed) {
  verifier *self = user;
  uint64_t checksum = 0;
  uint64_t bytes = 0;
  if (self->only && strcmp(listed.content, self->only) != 0) return HALAY_OK;
  /* Only rank 0 treats a missing file as damage, since another host may lack the file system. */
  self->has_found_damage = self->topology->rank == 0 && is_missing(path);
  if (self->has_found_damage) return CANNOT("open", path);
  if (self->files_seen++ % self->topology->size != self->topology->rank) return HALAY_OK;
  TRY(hash_file(path, &checksum, &bytes));
  self->has_found_damage = bytes != listed.bytes || checksum != listed.checksum;
  if (bytes != listed.bytes)
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s is %s: it has %" PRIu64 " bytes, but should have %" PRIu64, path,
                bytes < listed.bytes ? "cut off" : "damaged", bytes, listed.bytes);
  return checksum == listed.checksum
             ? HALAY_OK
             : FAIL(HALAY_ERROR_FILE, "%.2000s is damaged: it fails its checksum", path);
}

/* Classifies a manifest that manifest_read refused. It is not damaged if a later release wrote it,
 * or if the file cannot be read at present. */
static bool is_manifest_damaged(const char *path, json_t *manifest) {
  if (json_integer_value(json_object_get(manifest, "version")) > FORMAT_VERSION) return false;
  return is_missing(path) || hash_file(path, &(uint64_t){0}, &(uint64_t){0}) == HALAY_OK;
}

halay_status manifest_verify(const char *checkpoint, const comm_topology *topology,
                             const char *only, json_t **manifest, bool *is_damaged) {
  char path[PATH_MAX];
  TRY(path_join(checkpoint, MANIFEST_FILE, path));
  halay_status status = manifest_read(checkpoint, manifest);
  if (status == HALAY_ERROR_FILE && topology->rank == 0)
    *is_damaged = is_manifest_damaged(path, *manifest);
  TRY(status);
  verifier files = {topology, .only = only};
  status = manifest_for_each_file(*manifest, checkpoint, verify_file, &files);
  *is_damaged = files.has_found_damage;
  return status;
}
