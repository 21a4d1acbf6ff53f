/* A model of equal layers, a bucket each, with passes that the doubles' record shows. */
#ifndef HALAY_TESTS_GPU_LAYERS_H
#define HALAY_TESTS_GPU_LAYERS_H

#include "tests/doubles/controls.h"
#include "tests/support/job.h"

/* A whole number of blocks for each of 1 to 4 ranks. */
enum { LAYERS = 4, LAYER_LENGTH = 12 * 2048 };

/* It has taken its first step, and the GPU is idle. `clip` is max_grad_norm. */
halay_optimizer *layers_create(const char *name, halay_optimizer_options options, int count,
                               double clip);

/* Mark "forward" and "backward" for each layer; the second goes from the last down to `end`, and
 * is collective. */
void layers_forward(halay_optimizer *optimizer, cudaStream_t stream);
void layers_backward(halay_optimizer *optimizer, cudaStream_t stream, int end);

#endif
