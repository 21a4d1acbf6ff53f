/* A custom callback, which prints a line for each epoch and writes the learning curves. */
#pragma once

#include "examples/train/config.h"

#include <halay/halay.h>

typedef struct reporter reporter;

/* `callbacks` owns the reporter. Unless `checkpoints` is NULL, each checkpoint keeps the curves. */
reporter *reporter_add(halay_callbacks *callbacks, const train_config *config,
                       halay_checkpoints *checkpoints);

/* Writes the curves a last time. Returns false with the reason in halay_last_error(). */
bool reporter_finish(const reporter *self);
