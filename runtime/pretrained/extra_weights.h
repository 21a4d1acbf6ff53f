/* Checks the tensors of a pretrained file that the model lacks. Dropping a whole module, such as a
 * head, is usual. Dropping layers, or part of a layer, changes what the model computes. */
#pragma once

#include "runtime/checkpoint/safetensors.h"
#include "runtime/pretrained/weight_names.h"

/* The struct starts as zeros. */
typedef struct extra_weights {
  json_t *not_extra;   /* a set of the file's names */
  json_t *used_stems;  /* a set of the stems of the tensors that the model reads */
  size_t count;        /* of the extra tensors, which are skipped */
  const char *example; /* one of them */
} extra_weights;

/* Records the file's tensors whose type shows that they are not trained, such as position_ids. */
halay_status extra_weights_note_types(extra_weights *self, const safetensors *file);
/* Counts the extra tensors, and fails if one belongs among the model's layers. */
halay_status extra_weights_check(extra_weights *self, const weight_names *names);
void extra_weights_free(extra_weights *self);
