#ifndef HALAY_TRAIN_CPU_OPS_H
#define HALAY_TRAIN_CPU_OPS_H

#include "examples/train/device_ops.h"

/* Limits OpenBLAS to `threads`, since each rank would otherwise take every core of the host. */
const device_ops *cpu_ops(int threads);

#endif
