/* A growing array of bytes. A zeroed struct is an empty buffer. */
#pragma once

#include "core/status.h"

typedef struct buffer {
  char *data; /* The buffer's owner frees this. */
  size_t bytes, capacity;
} buffer;

/* `bytes` is the total capacity, and not an increment. */
halay_status buffer_reserve(buffer *self, size_t bytes);
halay_status buffer_append(buffer *self, const void *data, size_t bytes);
