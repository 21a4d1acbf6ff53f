/* A seeded training run that uses every feature of a step, for comparing one device with another.
 *
 * The run waits for the GPU only where it must, and it copies the weights at the moments when
 * forward and backward passes would read them. Wrongly ordered work therefore changes the
 * digest. */
#pragma once

#include "tests/support/job.h"

/* Collective. Without `has_inexact_sums`, the gradients are rounded so that their sum over the
 * ranks is exact in any order. */
uint64_t random_run_digest(halay_context *ctx, uint64_t seed, bool has_inexact_sums,
                           bool reproducible);
