/* A seeded run that uses all that a step offers, for comparing one device with another.
 *
 * It never waits for the GPU without cause, and it copies the weights aside as forward and backward
 * passes would read them. So work that is wrongly ordered changes the digest. */
#ifndef HALAY_TESTS_GPU_RANDOM_RUN_H
#define HALAY_TESTS_GPU_RANDOM_RUN_H

#include "tests/support/job.h"

/* Collective. Without `has_inexact_sums`, no order of adding up the ranks can change a bit. */
uint64_t random_run_digest(halay_context *ctx, uint64_t seed, bool has_inexact_sums,
                           bool reproducible);

#endif
