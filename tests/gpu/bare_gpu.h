/* A GPU and its kernels with no context, for programs that need neither MPI nor a test library. */
#pragma once

#include "kernels/backend.h"

#include <stdio.h>
#include <stdlib.h>

enum { CANNOT_RUN = 77 };

typedef struct bare_gpu {
  gpu_device *device;
  backend *kernels;
} bare_gpu;

static inline void must(halay_status status) {
  if (status == HALAY_OK) return;
  printf("failed: %s\n", halay_last_error());
  exit(EXIT_FAILURE);
}

/* Parses the program's one optional argument. */
static inline size_t count_argument(int argc, char **argv, const char *name, size_t least,
                                    size_t fallback) {
  if (argc == 1) return fallback;
  char *end = NULL;
  long long count = strtoll(argv[1], &end, 10);
  if (argc == 2 && *end == '\0' && count >= (long long)least) return (size_t)count;
  printf("usage: %s [%s], where %s is a number from %zu up\n", argv[0], name, name, least);
  exit(EXIT_FAILURE);
}

static inline bare_gpu bare_gpu_open(void) {
  bare_gpu self = {0};
  if (gpu_device_open(0, 0, &self.device) != HALAY_OK) {
    printf("there is no GPU to test: %s\n", halay_last_error());
    exit(CANNOT_RUN);
  }
  must(cuda_backend_create(self.device, &self.kernels));
  return self;
}

static inline void bare_gpu_close(bare_gpu self) {
  self.kernels->destroy(self.kernels);
  self.device->destroy(self.device);
}

static inline void *bare_gpu_allocate(bare_gpu self, size_t bytes) {
  void *memory = NULL;
  must(self.device->base.allocate(&self.device->base, bytes, "a test", &memory));
  return memory;
}

static inline void *bare_gpu_pin(bare_gpu self, size_t bytes) {
  void *memory = NULL;
  must(self.device->allocate_pinned(self.device, bytes, &memory));
  return memory;
}
