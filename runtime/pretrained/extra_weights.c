#include "runtime/pretrained/extra_weights.h"

#include "core/util.h"

#include <stdio.h>
#include <string.h>

/* Creates the set if it is NULL. */
static halay_status add_key(json_t **set, const char *key) {
  if (!*set) *set = json_object();
  return json_object_set_new_nocheck(*set, key, json_null()) == 0
             ? HALAY_OK
             : OUT_OF_MEMORY("reading weights");
}

halay_status extra_weights_note_types(extra_weights *self, const safetensors *file) {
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

static void find_stems(const char *name, stems *found) {
  size_t length = strlen(name);
  while (length > 0 && !strchr("./", name[length - 1])) length--;
  snprintf(found->module, sizeof found->module, "%.*s", (int)length, name);
  length = strcspn(name, "0123456789");
  found->layers[0] = '\0';
  if (name[length]) snprintf(found->layers, sizeof found->layers, "%.*s0", (int)length, name);
}

/* Returns NULL for a name without the prefixes, which belongs to another model or to a head. */
static const char *without_prefixes(const weight_names *names, const char *name) {
  size_t given = strlen(names->options.prefix);
  size_t inferred = strlen(names->file_prefix);
  bool is_inside = strncmp(name, names->options.prefix, given) == 0 &&
                   strncmp(name + given, names->file_prefix, inferred) == 0;
  return is_inside ? name + given + inferred : NULL;
}

static halay_status note_source(extra_weights *self, const weight_names *names, const char *key) {
  const char *name = without_prefixes(names, key);
  stems found;
  find_stems(name ? name : "", &found);
  if (found.module[0]) TRY(add_key(&self->used_stems, found.module));
  if (found.layers[0]) TRY(add_key(&self->used_stems, found.layers));
  return add_key(&self->not_extra, key);
}

halay_status extra_weights_check(extra_weights *self, const weight_names *names) {
  for (size_t i = 0; i < names->optimizer->model.params.count; i++)
    if (names->sources[i]) TRY(note_source(self, names, names->sources[i]));
  const char *key = NULL;
  json_t *entry = NULL;
  json_object_foreach(names->stored, key, entry) {
    if (json_object_get(self->not_extra, key)) continue;
    const char *name = without_prefixes(names, key);
    stems found;
    find_stems(name ? name : "", &found);
    /* Beside an "attn.weight", "attn.bias" is a true bias and not GPT-2's mask. */
    bool is_in_module = json_object_get(self->used_stems, found.module) != NULL;
    if (!is_in_module && is_known_unused(key)) continue;
    if (is_in_module || json_object_get(self->used_stems, found.layers))
      return FAIL(HALAY_ERROR_FILE,
                  "%.2000s has tensor '%.1100s', which the model lacks, so the model has fewer or "
                  "smaller layers than the file; if that is meant, set "
                  "halay_weights_options.allows_extra",
                  names->path, key);
    if (self->count++ == 0) self->example = key;
  }
  return HALAY_OK;
}

void extra_weights_free(extra_weights *self) {
  json_decref(self->not_extra);
  json_decref(self->used_stems);
}
