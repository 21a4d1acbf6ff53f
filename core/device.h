/* Where tensors live: memory, and streams that order the work on it. */
#ifndef HALAY_CORE_DEVICE_H
#define HALAY_CORE_DEVICE_H

#include "core/status.h"

/* A queue whose work runs in order. The host's is NULL: its work is done when a call returns. */
typedef struct device_stream *stream_handle;

enum { DEVICE_ALIGNMENT = 64 };

typedef struct device {
  /* Zeroed and aligned. Never NULL on success, even for 0 bytes. */
  halay_status (*allocate)(size_t bytes, const char *purpose, void **memory);
  void (*release)(void *memory, size_t bytes);
  /* Either side may be host memory. */
  halay_status (*copy)(void *to, const void *from, size_t bytes, stream_handle stream);
  halay_status (*zero)(void *memory, size_t bytes, stream_handle stream);
} device;

extern const device host_device;

#endif
