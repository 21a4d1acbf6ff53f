/* Checking a caller's halay_op, and turning it into a handle. */
#pragma once

#include "runtime/context.h"

/* Set `needs_outputs` if the caller gets no handle, and so could not find an output that Halay
 * allocates. */
halay_status request_read(const char *call, halay_context *context, const halay_op *ops,
                          size_t count, bool needs_outputs, halay_handle **result);
