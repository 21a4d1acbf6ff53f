/* A callback of the program's own: a line for each epoch, and the learning curves. */
#ifndef HALAY_TRAIN_REPORTER_H
#define HALAY_TRAIN_REPORTER_H

#include "examples/train/config.h"

#include <halay/halay.h>

/* With `checkpoints`, the curves so far are kept in them. */
halay_status reporter_add(halay_callbacks *callbacks, const config *settings,
                          halay_checkpoints *checkpoints);

#endif
