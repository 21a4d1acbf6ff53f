/* halay_optimizer_load_weights: finds the files, and reads the model's tensors from them. */
#include "core/os/files.h"
#include "core/sized_struct.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/weights.h"
#include "runtime/pretrained/weight_names.h"
#include "runtime/sharding/state.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct weights_loader {
  halay_optimizer *optimizer;
  char path[PATH_MAX], folder[PATH_MAX], config_path[PATH_MAX];
  json_t *index;      /* of the shards; NULL if the weights are in one file */
  safetensors single; /* open if there is no index */
  weight_names names;
  staged_weights staged;
} weights_loader;

static halay_status verify_if_checkpoint(const weights_loader *self, const char *folder) {
  TRY(folder_refuse_as_checkpoint(folder));
  if (!manifest_exists(folder)) return HALAY_OK;
  json_auto_t *manifest = NULL;
  return manifest_verify(folder, self->optimizer->context->topology, "weights", &manifest,
                         &(bool){false});
}

/* A single file wins over an index, as in transformers, which leaves the index of an earlier save
 * in the folder when it saves a single file. */
static halay_status find_files(weights_loader *self, const char *path) {
  char scratch[PATH_MAX];
  if (snprintf(self->path, PATH_MAX, "%s", path) >= PATH_MAX)
    return FAIL(HALAY_ERROR_FILE, "the path %.200s... is too long", path);
  if (path_is_folder(path)) {
    TRY(verify_if_checkpoint(self, path));
    TRY(path_join(path, WEIGHTS_FILE, self->path));
    TRY(path_join(path, WEIGHTS_INDEX_FILE, scratch));
    if (!path_exists(self->path) && path_exists(scratch)) memcpy(self->path, scratch, PATH_MAX);
  }
  snprintf(self->folder, PATH_MAX, "%s", dirname(memcpy(scratch, self->path, PATH_MAX)));
  return path_join(self->folder, "config.json", self->config_path);
}

static halay_status read_names(weights_loader *self) {
  if (!weight_name_ends_with(self->path, "index.json")) {
    TRY(safetensors_open(self->path, &self->single));
    self->names.stored = self->single.entries;
    self->names.metadata = self->single.metadata;
    return HALAY_OK;
  }
  TRY(json_file_read(self->path, &self->index));
  self->names.stored = json_object_get(self->index, "weight_map");
  self->names.metadata = json_object_get(self->index, "metadata");
  return json_is_object(self->names.stored)
             ? HALAY_OK
             : FAIL(HALAY_ERROR_FILE, "%.2000s has no object named weight_map", self->path);
}

/* Reads the tensors whose entry in the index is `shard`, or for NULL all that have a source. */
static halay_status read_tensors(weights_loader *self, const safetensors *file, json_t *shard) {
  for (size_t i = 0; i < self->optimizer->model.params.count; i++) {
    const char *source = self->names.sources[i];
    if (source && (!shard || json_equal(shard, json_object_get(self->names.stored, source))))
      TRY(weights_read_tensor(&self->staged, self->optimizer->model.params.items[i], file, source));
  }
  return weight_names_note_types(&self->names, file);
}

static halay_status read_shard_of(weights_loader *self, const char *source) {
  json_t *shard = json_object_get(self->names.stored, source);
  const char *name = json_string_value(shard);
  if (!name)
    return FAIL(HALAY_ERROR_FILE, "%.2000s names no file for tensor '%.1100s'", self->path, source);
  if (strchr(name, '/'))
    return FAIL(HALAY_ERROR_FILE, "%.2000s lists '%.200s', which is outside its folder", self->path,
                name);
  char path[PATH_MAX];
  safetensors file;
  TRY(path_join(self->folder, name, path));
  halay_status status = safetensors_open(path, &file);
  if (status == HALAY_OK && !json_object_get(file.entries, source))
    status = FAIL(HALAY_ERROR_FILE, "%.2000s has no tensor '%.1100s', though its index says so",
                  path, source);
  if (status == HALAY_OK) status = read_tensors(self, &file, shard);
  safetensors_close(&file);
  return status;
}

static halay_status read_weights(weights_loader *self, const char *call, const char *path,
                                 const halay_weights_options *options) {
  halay_weights_options *given = &self->names.options;
  REQUIRE_IN(call, path);
  TRY(sized_struct_read("halay_weights_options", options, given, sizeof *given));
  if (!given->prefix) given->prefix = "";
  if (strlen(given->prefix) > HALAY_MAX_NAME_BYTES)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the prefix is longer than %d bytes", call,
                HALAY_MAX_NAME_BYTES);
  TRY(checkpoints_check_between_batches(self->optimizer, call));
  TRY(resume_check_new_weights(self->optimizer->checkpoints));
  TRY(find_files(self, path));
  TRY(read_names(self));
  TRY(weight_names_match(&self->names));
  TRY(weights_begin(&self->staged));
  if (!self->index) TRY(read_tensors(self, &self->single, NULL));
  for (size_t i = 0; self->index && i < self->optimizer->model.params.count; i++)
    if (self->names.sources[i] && !self->staged.tensors[i].values)
      TRY(read_shard_of(self, self->names.sources[i]));
  return given->allows_extra ? HALAY_OK : weight_names_check_extra(&self->names);
}

static void log_differences(const weights_loader *self) {
  const halay_context *context = self->optimizer->context;
  const weight_names *names = &self->names;
  if (names->model_prefix[0] || names->file_prefix[0])
    LOG_ONCE(context, HALAY_LOG_INFO, "%.1500s: its '%.200s%s*' are loaded as the model's '%s*'",
             self->path, names->options.prefix, names->file_prefix, names->model_prefix);
  if (names->extra_count > 0)
    LOG_ONCE(
        context, HALAY_LOG_INFO,
        "%.2000s: passed over %zu tensor(s) of modules that the model lacks, such as '%.1100s'",
        self->path, names->extra_count, names->extra_example);
  size_t missing = 0;
  const halay_param *example = NULL;
  for (size_t i = 0; i < self->optimizer->model.params.count; i++)
    if (!names->sources[i] && missing++ == 0) example = self->optimizer->model.params.items[i];
  if (example)
    LOG_ONCE(context, HALAY_LOG_INFO,
             "%.2000s: %zu of the model's tensors are not in it, such as '%s'", self->path, missing,
             example->name);
}

static halay_status load_weights(halay_optimizer *optimizer, const char *call, const char *path,
                                 const halay_weights_options *options) {
  weights_loader self = {.optimizer = optimizer,
                         .single.file = -1,
                         .names = {optimizer, .path = self.path, .config_path = self.config_path},
                         .staged = {optimizer, .converts = true}};
  halay_status status = optimizer_check_call(
      optimizer, (call_check){.call = call, .status = read_weights(&self, call, path, options)});
  if (status == HALAY_OK) status = weights_install(&self.staged);
  if (status == HALAY_OK) {
    /* Each rank may have read a different copy of the file, so the replicas must be checked. */
    state_mark_all(optimizer, true);
    log_differences(&self);
  }
  weights_free(&self.staged);
  json_decref(self.names.not_extra);
  free(self.names.sources);
  safetensors_close(&self.single);
  json_decref(self.index);
  return status;
}

halay_status halay_optimizer_load_weights(halay_optimizer *optimizer, const char *path,
                                          const halay_weights_options *options) {
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context, load_weights(optimizer, __func__, path, options));
}
