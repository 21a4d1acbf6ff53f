/* Bytes that grow at the end. All zeros is an empty one. */
#ifndef HALAY_CORE_CONTAINERS_BUFFER_H
#define HALAY_CORE_CONTAINERS_BUFFER_H

#include "core/status.h"

typedef struct buffer {
  char *data; /* the owner frees it */
  size_t bytes, capacity;
} buffer;

/* Makes room for this many bytes in all. */
halay_status buffer_reserve(buffer *self, size_t bytes);
halay_status buffer_append(buffer *self, const void *data, size_t bytes);

#endif
