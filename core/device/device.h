/* The interface to the memory that tensors live in, on the host or on a GPU. */
#pragma once

#include "core/status.h"

/* A CUDA stream. The host has no streams, because its work is done when a call returns. */
typedef struct device_stream *stream_handle;

enum { DEVICE_ALIGNMENT = 64 };

typedef struct allocator allocator;

struct allocator {
  /* The memory is zeroed and aligned. It is never NULL on success, even for 0 bytes. */
  halay_status (*allocate)(const allocator *self, size_t bytes, const char *purpose, void **memory);
  void (*release)(const allocator *self, void *memory, size_t bytes);
  halay_status (*zero)(const allocator *self, void *memory, size_t bytes, stream_handle stream);
};

extern const allocator host_allocator;
