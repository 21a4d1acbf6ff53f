/* Tests that every rank of an mpirun job runs together. */
#pragma once

#include "tests/support/check.h"

extern halay_context *context; /* over all ranks, with default settings */
extern int rank, ranks;

/* The first failure on any rank ends the job, since the other ranks would wait for that rank. */
int run_job(const struct CMUnitTest *tests, size_t count);
/* Returns 77, CTest's code for a skip, if there is no such device. */
int run_job_on(const char *device_name, const struct CMUnitTest *tests, size_t count);

/* The first `count` ranks get a context of their own; the others get NULL. */
halay_context *context_of_first(int count);

void assert_same_on_all_ranks(uint64_t value);

/* Each returns a committed optimizer with the one tensor "w", whose weights are 0. */
halay_optimizer *one_tensor(const char *name, int64_t length);
halay_optimizer *one_typed_tensor(const char *name, halay_dtype dtype, int64_t length,
                                  const halay_optimizer_options *options);

/* These write and read device memory of any floating-point type as floats. */
void put_floats(halay_optimizer *optimizer, void *to, halay_dtype dtype, const float *values,
                int64_t length);
void get_floats(halay_optimizer *optimizer, float *values, const void *from, halay_dtype dtype,
                int64_t length);

/* Both are collective. scratch_make creates an empty folder, and gives all ranks its path. */
void scratch_make(char path[64]);
void scratch_remove(const char *path);

float *weights_of(halay_optimizer *optimizer, const char *tensor);
float *grads_of(halay_optimizer *optimizer, const char *tensor);
