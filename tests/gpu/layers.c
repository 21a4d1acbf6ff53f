#include "tests/gpu/layers.h"

#include <stdio.h>

halay_optimizer *layers_create(const char *name, halay_optimizer_options options, int count,
                               double clip) {
  halay_optimizer *optimizer = NULL;
  options.size = sizeof options;
  options.bucket_bytes = LAYER_LENGTH * sizeof(float);
  OK(halay_optimizer_create(context, name, &options, &optimizer));
  OK(halay_optimizer_set(optimizer, "max_grad_norm", clip));
  for (int i = 0; i < count; i++) {
    char layer[16];
    snprintf(layer, sizeof layer, "w%d", i);
    OK(halay_optimizer_add(optimizer, layer, HALAY_F32, (int64_t[]){LAYER_LENGTH}, 1, NULL));
  }
  OK(halay_optimizer_commit(optimizer));
  OK(halay_step(optimizer, NULL));
  OK(halay_synchronize(optimizer));
  return optimizer;
}

void layers_forward(halay_optimizer *optimizer, cudaStream_t stream) {
  for (size_t i = 0; i < halay_optimizer_param_count(optimizer); i++) {
    OK(halay_param_wait(halay_optimizer_param(optimizer, i)));
    trace_mark("forward", stream);
  }
}

void layers_backward(halay_optimizer *optimizer, cudaStream_t stream, int end) {
  for (int i = (int)halay_optimizer_param_count(optimizer) - 1; i >= end; i--) {
    trace_mark("backward", stream);
    OK(halay_param_ready(halay_optimizer_param(optimizer, (size_t)i)));
  }
  /* A barrier may share a round with the buckets, but the next one runs after they are queued. */
  for (int i = 0; i < 2; i++) OK(halay_barrier(halay_optimizer_context(optimizer), "barrier"));
}
