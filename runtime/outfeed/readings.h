/* The numbers that go into records. */
#pragma once

#include "runtime/optimizer.h"

/* Reads this rank's gradient as float32, and adds the accumulated micro-batches on request. */
halay_status read_gradient(const halay_param *param, bool with_accumulated, float *values);
/* Whether the gradients are still the zeros that halay_accumulate left. */
halay_status gradients_are_zero(const halay_optimizer *optimizer, bool *are_zero);

enum { GRADIENT_NORM, WEIGHT_NORM, TRUST_RATIO, NON_FINITE_COUNT, STATISTICS };

/* Collective, after a step that measured. Brings every block's figures to this host. */
halay_status gather_statistics(halay_optimizer *optimizer);
void read_statistics(const halay_param *param, float values[STATISTICS]);
