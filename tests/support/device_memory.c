#include "tests/support/device_memory.h"

#include "runtime/optimizer.h"

float *device_floats(halay_context *ctx, size_t length) {
  if (!ctx->gpu) return zeros(length, sizeof(float));
  void *memory = NULL;
  OK(ctx->backend->device->allocate(ctx->backend->device, length * sizeof(float), "a test",
                                    &memory));
  return memory;
}

void device_free(halay_context *ctx, float *memory) {
  if (ctx->gpu)
    ctx->backend->device->release(ctx->backend->device, memory, 0);
  else
    free(memory);
}

void device_copy(halay_optimizer *optimizer, float *to, const float *from, size_t length) {
  const gpu_context *gpu = optimizer->context->gpu;
  if (gpu)
    OK(gpu->device->copy(gpu->device, to, from, length * sizeof *to, optimizer->stream));
  else
    memcpy(to, from, length * sizeof *to);
}
