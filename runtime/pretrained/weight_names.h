/* Which of a pretrained file's tensors each of the model's tensors is read from. Beyond equal
 * names, this follows transformers: a base model's prefix, old names, and tied tensors. */
#ifndef HALAY_RUNTIME_PRETRAINED_WEIGHT_NAMES_H
#define HALAY_RUNTIME_PRETRAINED_WEIGHT_NAMES_H

#include "core/json.h"
#include "runtime/optimizer.h"

typedef struct weight_names {
  const halay_optimizer *optimizer;
  halay_weights_options options; /* the prefix is not NULL */
  const char *path;              /* of the file or index */
  const char *config_path;       /* where transformers' config.json would be */
  json_t *stored;                /* an object whose keys are the file's names */
  json_t *metadata; /* may be NULL; maps a tied tensor's dropped name to its kept one */

  const char *
      *sources; /* for each of the model's tensors, a key of `stored` or NULL; the owner frees it */
  /* What only the model's names, or only the file's, begin with. At most one is not empty. */
  char model_prefix[HALAY_MAX_NAME_BYTES + 1], file_prefix[HALAY_MAX_NAME_BYTES + 1];
} weight_names;

/* Sets the sources and prefixes from the other fields. Fails if a tensor is missing, unless
 * allowed. */
halay_status weight_names_match(weight_names *self);

/* Whether `name` is `ending`, or ends with a dot and `ending`. */
bool weight_name_ends_with(const char *name, const char *ending);

#endif
