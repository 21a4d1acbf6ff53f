/* A callback of the example's own: a progress bar, a line for each epoch, and the curves. */
#ifndef HALAY_TRAIN_REPORTER_H
#define HALAY_TRAIN_REPORTER_H

#include "examples/train/config.h"

#include <halay/halay.h>

/* For one rank to add, after the callbacks whose logs it should show. */
halay_status reporter_add(halay_callbacks *callbacks, const config *settings);

#endif
