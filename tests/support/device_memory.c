#include "tests/support/device_memory.h"

#include "runtime/optimizer.h"

float *device_floats(halay_context *where, size_t length) {
  if (!where->gpu) return zeros(length, sizeof(float));
  void *memory = NULL;
  OK(where->backend->device->allocate(where->backend->device, length * sizeof(float), "a test",
                                      &memory));
  return memory;
}

void device_free(halay_context *where, float *memory) {
  if (where->gpu)
    where->backend->device->release(where->backend->device, memory, 0);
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
