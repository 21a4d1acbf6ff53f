/* This rank's gradients on their way into a step: missing ones, and accumulated micro-batches. */
#ifndef HALAY_RUNTIME_GRADIENTS_H
#define HALAY_RUNTIME_GRADIENTS_H

#include "runtime/optimizer.h"

/* Sets work.is_active to this rank's own answer. Returns whether every tensor has a gradient. */
bool gradients_mark_present(halay_optimizer *optimizer);

/* Leaves this rank's whole contribution in the gradient of each active tensor. */
halay_status gradients_finish(halay_optimizer *optimizer);

#endif
