/* Memory on a context's device, whichever that is, as a user's own framework would have it. */
#ifndef HALAY_TESTS_DEVICE_MEMORY_H
#define HALAY_TESTS_DEVICE_MEMORY_H

#include "tests/support/check.h"

/* Zeroed. */
float *device_floats(halay_context *ctx, size_t length);
void device_free(halay_context *ctx, float *memory);
/* Queued on the optimizer's stream. */
void device_copy(halay_optimizer *optimizer, float *to, const float *from, size_t length);

#endif
