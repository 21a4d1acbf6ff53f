/* An optimizer's two lists of regular expressions, no_decay and no_adapt, which pick tensors by
 * name. */
#pragma once

#include "runtime/optimizer.h"

halay_status patterns_init(halay_optimizer *optimizer, const preset *defaults);
void patterns_clear(pattern_list *self);

/* Sets the tensor's no_decay and no_adapt. */
void patterns_apply(halay_param *param);

/* A commit calls this first. It fails if a pattern matches nothing only because of its case. */
halay_status patterns_check_case(const halay_optimizer *optimizer);
/* A commit calls this last. It warns once of each pattern that matches no tensor. */
void patterns_warn_of_unmatched(halay_optimizer *optimizer);
