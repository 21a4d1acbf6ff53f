/* From hyperparameters to the coefficients that kernels take. */
#ifndef HALAY_RUNTIME_STEP_COEFFICIENTS_H
#define HALAY_RUNTIME_STEP_COEFFICIENTS_H

#include "runtime/optimizer.h"

/* Counts an update for each active tensor and gives it its rule; the others get NOT_UPDATED. */
void coefficients_fill(halay_optimizer *optimizer);

/* The group's momentum for the coming update, with any correction. */
double group_momentum(const halay_group *group);

#endif
