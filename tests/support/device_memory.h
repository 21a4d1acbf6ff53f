/* Memory on a context's device, CPU or GPU, such as a user's own framework would allocate. */
#pragma once

#include "tests/support/check.h"

/* The memory is zeroed. */
float *device_floats(halay_context *ctx, size_t length);
void device_free(halay_context *ctx, float *memory);
/* On a GPU, the copy is queued on the optimizer's stream. */
void device_copy(halay_optimizer *optimizer, float *to, const float *from, size_t length);
