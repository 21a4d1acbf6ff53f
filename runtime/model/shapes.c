#include "runtime/model/shapes.h"

#include <halay/param.h>
#include <inttypes.h>
#include <stdio.h>

/* Far beyond any memory, and far enough below 2^64 that sums of byte counts cannot wrap. */
static const int64_t max_length = (int64_t)1 << 38;

#define WHO "%s%s%s%s"
#define WHO_IS subject, name ? " '" : "", name ? name : "", name ? "'" : ""

halay_status shape_read(const char *subject, const char *name, const int64_t *shape, int ndim,
                        int64_t *copy, size_t *length) {
  if (ndim < 0 || ndim > HALAY_MAX_DIMS)
    return FAIL(HALAY_ERROR_ARGUMENT, WHO " has %d dimensions, but may have 0 to %d", WHO_IS, ndim,
                HALAY_MAX_DIMS);
  if (ndim > 0 && !shape) return FAIL(HALAY_ERROR_ARGUMENT, "the shape of " WHO " is NULL", WHO_IS);
  /* An empty tensor's other dimensions count too, since rows may be added to it. */
  int64_t product = 1;
  bool is_empty = false;
  for (int axis = 0; axis < ndim; axis++) {
    if (shape[axis] < 0)
      return FAIL(HALAY_ERROR_ARGUMENT, "dimension %d of " WHO " is negative: %" PRId64, axis,
                  WHO_IS, shape[axis]);
    is_empty |= shape[axis] == 0;
    if (shape[axis] > 0 &&
        (__builtin_mul_overflow(product, shape[axis], &product) || product > max_length))
      return FAIL(HALAY_ERROR_ARGUMENT, WHO " has more than 2^38 elements", WHO_IS);
    copy[axis] = shape[axis];
  }
  *length = is_empty ? 0 : (size_t)product;
  return HALAY_OK;
}

const char *shape_text(const int64_t *shape, int ndim, char text[SHAPE_TEXT_BYTES]) {
  size_t used = (size_t)snprintf(text, SHAPE_TEXT_BYTES, "[");
  for (int axis = 0; axis < ndim; axis++)
    used += (size_t)snprintf(text + used, SHAPE_TEXT_BYTES - used, "%s%" PRId64, axis ? ", " : "",
                             shape[axis]);
  snprintf(text + used, SHAPE_TEXT_BYTES - used, "]");
  return text;
}
