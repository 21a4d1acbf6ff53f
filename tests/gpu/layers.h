/* A model of equal layers, one bucket each, whose passes leave markers in the doubles' trace. */
#pragma once

#include "tests/doubles/controls.h"
#include "tests/support/job.h"

/* A layer divides into whole blocks among 1 to 4 ranks. */
enum { LAYERS = 4, LAYER_LENGTH = 12 * 2048 };

/* On return the optimizer has taken one step and the GPU is idle. `clip` is max_grad_norm. */
halay_optimizer *layers_create(const char *name, halay_optimizer_options options, int count,
                               double clip);

/* Each adds a marker, "forward" or "backward", to the trace for every layer. layers_backward is
 * collective, and marks gradients ready from the last layer down to layer `end`. */
void layers_forward(halay_optimizer *optimizer, cudaStream_t stream);
void layers_backward(halay_optimizer *optimizer, cudaStream_t stream, int end);
