#include "core/sized_struct.h"

#include "core/util.h"

#include <string.h>

enum { LARGEST_PLAUSIBLE_BYTES = 1024 };

static size_t declared_size(const void *theirs) { return *(const size_t *)theirs; }

halay_status sized_struct_check(const char *type, const void *theirs) {
  if (!theirs) return HALAY_OK;
  size_t size = declared_size(theirs);
  if (size >= sizeof size && size <= LARGEST_PLAUSIBLE_BYTES && size % sizeof size == 0)
    return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT,
              "%s.size is %zu; set it to sizeof(%s), as the struct's _DEFAULTS macro does", type,
              size, type);
}

halay_status sized_struct_read(const char *type, const void *theirs, void *ours, size_t our_size) {
  memset(ours, 0, our_size);
  if (!theirs) return HALAY_OK;
  TRY(sized_struct_check(type, theirs));
  size_t size = declared_size(theirs);
  for (size_t i = our_size; i < size; i++)
    if (((const char *)theirs)[i] != 0)
      return FAIL(HALAY_ERROR_UNSUPPORTED, "%s sets a field that is newer than Halay %s", type,
                  HALAY_VERSION);
  memcpy(ours, theirs, min_size(size, our_size));
  return HALAY_OK;
}

void sized_struct_write(void *theirs, const void *ours, size_t our_size) {
  if (!theirs) return;
  size_t shared = min_size(declared_size(theirs), our_size);
  memcpy((size_t *)theirs + 1, (const size_t *)ours + 1, shared - sizeof(size_t));
}
