/* Tensors of any type, on the host or on the job's GPU, written and read as doubles. */
#pragma once

#include "tests/support/job.h"

bool job_has_gpu(void);

/* The memory is zeroed. */
void *tensor_allocate(bool on_gpu, size_t length);
void tensor_free(bool on_gpu, void *memory);

/* Integers wrap around. These functions are not thread-safe. */
void tensor_write(bool on_gpu, void *memory, halay_dtype dtype, const double *values,
                  size_t length);
void tensor_read(bool on_gpu, const void *memory, halay_dtype dtype, double *values, size_t length);

/* Returns the value as it reads back after being stored in that type. */
double as_stored(halay_dtype dtype, double value);
