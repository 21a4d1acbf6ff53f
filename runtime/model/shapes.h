#pragma once

#include "core/status.h"

/* Checks a caller's shape, copies it, and counts its elements. Errors speak of `subject`, followed
 * by `name` unless that is NULL. */
halay_status shape_read(const char *subject, const char *name, const int64_t *shape, int ndim,
                        int64_t *copy, size_t *length);

enum { SHAPE_TEXT_BYTES = 400 };

/* Such as "[3, 4]". Returns `text`. */
const char *shape_text(const int64_t *shape, int ndim, char text[SHAPE_TEXT_BYTES]);
