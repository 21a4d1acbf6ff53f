/* The tensors of a pretrained file that the model has no place for. Dropping a whole module, such
 * as a head, is usual. Dropping layers, or part of one, leaves a model that computes something
 * else. */
#ifndef HALAY_RUNTIME_PRETRAINED_EXTRA_WEIGHTS_H
#define HALAY_RUNTIME_PRETRAINED_EXTRA_WEIGHTS_H

#include "runtime/checkpoint/safetensors.h"
#include "runtime/pretrained/weight_names.h"

/* All zeros at first. */
typedef struct extra_weights {
  json_t *not_extra;   /* a set of the file's names */
  json_t *used_stems;  /* a set: how the names in the model's modules and lists of layers begin */
  size_t count;        /* of those passed over */
  const char *example; /* one of them */
} extra_weights;

/* Notes the file's tensors that cannot be trained weights, such as position_ids. */
halay_status extra_weights_note_types(extra_weights *self, const safetensors *file);
/* Counts the extra tensors, and fails if one belongs among the model's layers. */
halay_status extra_weights_check(extra_weights *self, const weight_names *names);
void extra_weights_free(extra_weights *self);

#endif
