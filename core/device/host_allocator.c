#include "core/device/device.h"

#include "core/os/pages.h"

#include <stdlib.h>
#include <string.h>

/* A fresh mapping is already zero, and takes no memory until it is touched. The state of a frozen
 * tensor, or of SGD without momentum, is never touched. */
static bool deserves_mapping(size_t bytes) { return bytes >= 256 * KIB; }

static halay_status host_allocate(const allocator *self, size_t bytes, const char *purpose,
                                  void **memory) {
  (void)self;
  if (deserves_mapping(bytes))
    *memory = pages_map(bytes);
  else if (posix_memalign(memory, DEVICE_ALIGNMENT, max_size(bytes, 1)) == 0)
    memset(*memory, 0, bytes);
  else
    *memory = NULL;
  if (*memory) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, "out of memory: %zu bytes for %s", bytes, purpose);
}

static void host_release(const allocator *self, void *memory, size_t bytes) {
  (void)self;
  if (memory && deserves_mapping(bytes))
    pages_unmap(memory, bytes);
  else
    free(memory);
}

static halay_status host_zero(const allocator *self, void *memory, size_t bytes,
                              stream_handle stream) {
  (void)self;
  (void)stream;
  if (bytes > 0) memset(memory, 0, bytes);
  return HALAY_OK;
}

const allocator host_allocator = {host_allocate, host_release, host_zero};
