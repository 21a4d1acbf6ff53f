/* Matches the model's tensors to those of a pretrained file. Beyond equal names, the rules are
 * those of transformers: a base model's prefix, old names, and tied tensors. */
#pragma once

#include "runtime/checkpoint/safetensors.h"
#include "runtime/optimizer.h"

typedef struct weight_names {
  const halay_optimizer *optimizer;
  halay_weights_options options; /* whose prefix is never NULL */
  const char *path;              /* of the file or index */
  const char *config_path;       /* where transformers' config.json would be */
  json_t *stored;                /* an object whose keys are the file's names */
  json_t *metadata; /* may be NULL; maps a tied tensor's dropped name to its kept one */

  /* For each of the model's tensors, a key of `stored` or NULL. The caller frees the array. */
  const char **sources;
  /* The prefix that only the model's names, or only the file's, have. At least one is empty. */
  char model_prefix[HALAY_MAX_NAME_BYTES + 1], file_prefix[HALAY_MAX_NAME_BYTES + 1];

  json_t *not_extra;         /* a set of the file's names, which the caller frees */
  size_t extra_count;        /* of the file's tensors that the model lacks, which are skipped */
  const char *extra_example; /* one of those tensors */
} weight_names;

/* Sets the sources and prefixes from the other fields. Fails if a tensor is missing, unless the
 * options allow that. */
halay_status weight_names_match(weight_names *self);
/* Records the file's tensors whose type shows that they are not trained, such as position_ids. */
halay_status weight_names_note_types(weight_names *self, const safetensors *file);
/* Counts the extra tensors, and fails if one belongs among the model's layers. */
halay_status weight_names_check_extra(weight_names *self);

/* Returns whether `name` is `ending`, or ends with a dot and `ending`. */
bool weight_name_ends_with(const char *name, const char *ending);
