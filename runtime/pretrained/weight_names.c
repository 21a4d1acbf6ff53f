#include "runtime/pretrained/weight_names.h"

#include "core/os/files.h"
#include "core/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *model_name(const weight_names *self, size_t index) {
  return halay_param_name(self->optimizer->model.params.items[index]);
}

/* Returns the rest of `name`, or NULL if it does not begin with `prefix`. */
static const char *after(const char *name, const char *prefix) {
  return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : NULL;
}

bool weight_name_ends_with(const char *name, const char *ending) {
  if (strlen(name) < strlen(ending)) return false;
  const char *tail = name + strlen(name) - strlen(ending);
  return strcmp(tail, ending) == 0 && (tail == name || tail[-1] == '.');
}

/* ---- One name. */

static const char *stored_key(const weight_names *self, const char *name) {
  return name ? json_object_iter_key(json_object_iter_at(self->stored, name)) : NULL;
}

/* Adds the file's prefixes to `name`, and returns the matching key of `stored`, or NULL. */
static const char *find_stored(const weight_names *self, const char *name) {
  static const char *const old_names[][2] = {{"LayerNorm.weight", "LayerNorm.gamma"},
                                             {"LayerNorm.bias", "LayerNorm.beta"}};
  char whole[3 * HALAY_MAX_NAME_BYTES + 1];
  snprintf(whole, sizeof whole, "%s%s%s", self->options.prefix, self->file_prefix, name);
  const char *key = stored_key(self, whole);
  if (!key) key = stored_key(self, json_string_value(json_object_get(self->metadata, whole)));
  for (size_t i = 0; i < LENGTH(old_names) && !key; i++) {
    if (!weight_name_ends_with(whole, old_names[i][0])) continue;
    memcpy(whole + strlen(whole) - strlen(old_names[i][0]), old_names[i][1],
           strlen(old_names[i][1]) + 1);
    key = stored_key(self, whole);
  }
  return key;
}

/* Returns how many of the model's tensors have a source. */
static size_t find_sources(weight_names *self) {
  size_t found = 0;
  for (size_t i = 0; i < self->optimizer->model.params.count; i++) {
    const char *rest = after(model_name(self, i), self->model_prefix);
    self->sources[i] = find_stored(self, rest ? rest : model_name(self, i));
    found += self->sources[i] != NULL;
  }
  return found;
}

/* ---- A base model's prefix. transformers takes the prefix from the model's class. Halay infers it
 * as the first component of the model's names or of the file's, if exactly one such component makes
 * the names match. */

typedef struct prefix_search {
  const char *names[2]; /* up to two matching names whose first components differ */
  size_t matches;
} prefix_search;

/* Includes the separator. Returns 0 if the name has only one component. */
static int first_part_length(const char *name) {
  size_t length = strcspn(name, "./");
  return name[length] && length < HALAY_MAX_NAME_BYTES ? (int)length + 1 : 0;
}

static void note_match(prefix_search *search, const char *name) {
  if (search->matches++ == 0) search->names[0] = name;
  if (strncmp(search->names[0], name, (size_t)first_part_length(name)) != 0)
    search->names[1] = name;
}

static bool file_has_first_part_of(const weight_names *self, const char *name) {
  FOR_EACH_KEY(key, self->stored) {
    const char *rest = after(key, self->options.prefix);
    if (rest && strncmp(rest, name, (size_t)first_part_length(name)) == 0) return true;
  }
  return false;
}

/* `found` tensors match without a prefix. A head's tensors may do so while the base model's need
 * one. */
static halay_status infer_prefix(weight_names *self, size_t found) {
  prefix_search search = {0};
  for (size_t i = 0; i < self->optimizer->model.params.count; i++) {
    const char *name = model_name(self, i);
    if (!self->sources[i] && find_stored(self, name + first_part_length(name)))
      note_match(&search, name);
  }
  if (search.matches <= found ||
      (!search.names[1] && file_has_first_part_of(self, search.names[0])))
    search = (prefix_search){0};
  bool is_models = search.matches > 0;
  FOR_EACH_KEY(key, self->stored) {
    const char *name = found == 0 && !is_models ? after(key, self->options.prefix) : NULL;
    if (name && halay_optimizer_find(self->optimizer, name + first_part_length(name)))
      note_match(&search, name);
  }
  const char *const *names = search.names;
  if (names[1])
    return FAIL(
        HALAY_ERROR_FILE,
        "the names in %.1500s fit the model's with the prefix '%.*s', but also with '%.*s'%s",
        self->path, first_part_length(names[0]), names[0], first_part_length(names[1]), names[1],
        is_models ? "" : "; choose one with halay_weights_options.prefix");
  if (names[0])
    memcpy(is_models ? self->model_prefix : self->file_prefix, names[0],
           (size_t)first_part_length(names[0]));
  return HALAY_OK;
}

/* ---- Tied embeddings. transformers saves them once, and records the tie only in config.json. */

static bool may_be_tied(const char *a, const char *b) {
  static const char *const ties[][2] = {{"lm_head.weight", "wte.weight"},
                                        {"lm_head.weight", "embed_tokens.weight"},
                                        {"lm_head.weight", "shared.weight"},
                                        {"lm_head.weight", "word_embeddings.weight"},
                                        {"lm_head.decoder.weight", "word_embeddings.weight"},
                                        {"lm_head.decoder.bias", "lm_head.bias"},
                                        {"predictions.decoder.weight", "word_embeddings.weight"},
                                        {"predictions.decoder.bias", "predictions.bias"},
                                        {"vocab_projector.weight", "word_embeddings.weight"},
                                        {"proj_out.weight", "embed_tokens.weight"},
                                        {"embed_tokens.weight", "shared.weight"}};
  for (size_t i = 0; i < LENGTH(ties); i++)
    for (size_t side = 0; side < 2; side++)
      if (weight_name_ends_with(a, ties[i][side]) &&
          (!b || weight_name_ends_with(b, ties[i][!side])))
        return true;
  return false;
}

/* Returns NULL unless exactly one of the file's tensors may be tied to `name`. */
static const char *find_tied(const weight_names *self, const char *name) {
  if (!may_be_tied(name, NULL)) return NULL;
  const char *tied = NULL;
  FOR_EACH_KEY(key, self->stored) {
    const char *rest = after(key, self->options.prefix);
    if (!rest || !may_be_tied(name, rest)) continue;
    if (tied) return NULL;
    tied = key;
  }
  return tied;
}

/* transformers 4 leaves the setting out when it is true. */
static halay_status read_config(const char *path, bool *ties) {
  json_auto_t *config = NULL;
  if (path_exists(path)) TRY(json_file_read(path, &config));
  json_t *text_config = json_object_get(config, "text_config");
  *ties = json_object_get(config, "model_type") &&
          !json_is_false(json_object_get(config, "tie_word_embeddings")) &&
          !json_is_false(json_object_get(text_config, "tie_word_embeddings"));
  return HALAY_OK;
}

/* ---- All names. */

static halay_status refuse_missing(const weight_names *self, const char *name, const char *tied) {
  if (tied)
    return FAIL(HALAY_ERROR_FILE,
                "%.2000s has no tensor '%.200s%s', and no config.json beside it says that this is "
                "tied to '%.200s'",
                self->path, self->options.prefix, name, tied);
  const char *example = json_object_iter_key(json_object_iter(self->stored));
  return FAIL(HALAY_ERROR_FILE, "%.2000s has no tensor '%.200s%s'%s%.200s", self->path,
              self->options.prefix, name, example ? "; among its names is " : "",
              example ? example : "");
}

halay_status weight_names_match(weight_names *self) {
  size_t count = self->optimizer->model.params.count;
  self->sources = calloc(count, sizeof *self->sources);
  if (!self->sources) return OUT_OF_MEMORY("reading weights");
  size_t found = find_sources(self);
  if (found == count) return HALAY_OK;
  TRY(infer_prefix(self, found));
  /* A file that has none of the names is surely not what was meant. */
  if (find_sources(self) == 0) return refuse_missing(self, model_name(self, 0), NULL);
  for (size_t i = 0; i < count; i++) {
    if (self->sources[i]) continue;
    const char *tied = find_tied(self, model_name(self, i));
    bool ties = false;
    if (tied) TRY(read_config(self->config_path, &ties));
    if (ties) self->sources[i] = tied;
    if (!ties && !self->options.allows_missing)
      return refuse_missing(self, model_name(self, i), tied);
  }
  return HALAY_OK;
}

/* ---- The file's extra tensors, which the model lacks. Dropping a whole module, such as a head, is
 * usual. Dropping layers, or part of a layer, changes what the model computes. */

/* Creates the set if it is NULL. */
static halay_status add_key(json_t **set, const char *key) {
  if (!*set) *set = json_object();
  return json_object_set_new_nocheck(*set, key, json_null()) == 0
             ? HALAY_OK
             : OUT_OF_MEMORY("reading weights");
}

halay_status weight_names_note_types(weight_names *self, const safetensors *file) {
  for (size_t i = 0; i < file->count; i++)
    if (file->tensors[i].spec.dtype > HALAY_F64)
      TRY(add_key(&self->not_extra, file->tensors[i].name));
  return HALAY_OK;
}

/* Published models hold these constants and unused tensors, which transformers ignores too. */
static bool is_known_unused(const char *name) {
  static const char *const endings[] = {"attn.bias",
                                        "attention.bias",
                                        "crossattention.bias",
                                        "masked_bias",
                                        "attn_mask",
                                        "inv_freq",
                                        "EncDecAttention.relative_attention_bias.weight"};
  for (size_t i = 0; i < LENGTH(endings); i++)
    if (weight_name_ends_with(name, endings[i])) return true;
  return false;
}

/* For "h.12.mlp.bias", `module` is "h.12.mlp." and `layers` is "h.0". A stem that the name lacks is
 * empty. */
typedef struct stems {
  char module[HALAY_MAX_NAME_BYTES + 1], layers[HALAY_MAX_NAME_BYTES + 2];
} stems;

/* A key without the prefixes belongs to another model or to a head, and has no stems. */
static stems stems_of(const weight_names *self, const char *key) {
  stems found = {"", ""};
  const char *rest = after(key, self->options.prefix);
  const char *name = rest ? after(rest, self->file_prefix) : NULL;
  if (!name) return found;
  size_t length = strlen(name);
  while (length > 0 && !strchr("./", name[length - 1])) length--;
  snprintf(found.module, sizeof found.module, "%.*s", (int)length, name);
  length = strcspn(name, "0123456789");
  if (name[length]) snprintf(found.layers, sizeof found.layers, "%.*s0", (int)length, name);
  return found;
}

halay_status weight_names_check_extra(weight_names *self) {
  json_auto_t *used_stems = NULL;
  for (size_t i = 0; i < self->optimizer->model.params.count; i++) {
    if (!self->sources[i]) continue;
    stems found = stems_of(self, self->sources[i]);
    if (found.module[0]) TRY(add_key(&used_stems, found.module));
    if (found.layers[0]) TRY(add_key(&used_stems, found.layers));
    TRY(add_key(&self->not_extra, self->sources[i]));
  }
  FOR_EACH_KEY(key, self->stored) {
    if (json_object_get(self->not_extra, key)) continue;
    stems found = stems_of(self, key);
    /* Beside an "attn.weight", "attn.bias" is a true bias and not GPT-2's mask. */
    bool is_in_module = json_object_get(used_stems, found.module) != NULL;
    if (!is_in_module && is_known_unused(key)) continue;
    if (is_in_module || json_object_get(used_stems, found.layers))
      return FAIL(HALAY_ERROR_FILE,
                  "%.2000s has tensor '%.1100s', which the model lacks, so the model has fewer or "
                  "smaller layers than the file; if that is meant, set "
                  "halay_weights_options.allows_extra",
                  self->path, key);
    if (self->extra_count++ == 0) self->extra_example = key;
  }
  return HALAY_OK;
}
