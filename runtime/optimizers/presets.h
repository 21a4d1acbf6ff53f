#ifndef HALAY_RUNTIME_OPTIMIZERS_PRESETS_H
#define HALAY_RUNTIME_OPTIMIZERS_PRESETS_H

#include "runtime/optimizers/algorithm.h"

halay_status preset_find(const char *name, const preset **found);

#endif
